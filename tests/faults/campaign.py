"""Injects seeded faults into a job that trains on real daemons, and checks it after each.

Run it as root, from the repository's root:
    build/venv/bin/python -m tests.faults.campaign --catalog etcd --faults 100 --seed 1
After each fault all ranks must load one step, bit-exact and no older than the last protected one,
the job must go on, and its memory must stay bounded.
"""

import argparse
import collections
import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import grpc

from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.harness import wait_until
from tests.cluster.launchers import Launchers
from tests.cluster.model_job import SPEC, STATE_BYTES, blocks, flip_byte, labelled_blocks, scheduler
from tests.cluster.model_worker import read_notes
from tests.faults.rig import NODES, Rig

# Each has at least two nodes, so that one may be lost.
LAYOUTS = [("tp=2", 2), ("pp=2", 2), ("dp=2", 2), ("tp=3", 3), ("pp=3", 3), ("dp=2,tp=2", 2)]
TRAINING_PHASES = ["save", "copy", "persist"]
RESCALE_PHASES = {
    "prepare": pb.Operation.PREPARING,
    "stop": pb.Operation.STOPPING,
    "move": pb.Operation.MOVING,
    "release": pb.Operation.SUCCEEDED,
}
VICTIMS = ["worker", "source", "receiver", "coordinator", "leader"]
OTHER_FAULTS = ["lose node", "cut link", "fill arena", "fill disk", "race"]
# The second outlasts a node's lease.
OUTAGE_SECONDS = [1, 7]
RECOVERY_SECONDS = 120


def every_fault(catalog):
    victims = VICTIMS if catalog == "etcd" else VICTIMS[:-1]
    faults = [f"{how} {victim}" for how in ("kill", "freeze") for victim in victims] + OTHER_FAULTS
    flips = [("flip bytes", then) for then in ("restart", "rescale")] * 2
    return [*itertools.product(faults, [*TRAINING_PHASES, *RESCALE_PHASES]), *flips]


def spin_until(condition, what):
    deadline = time.monotonic() + RECOVERY_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not come"
        time.sleep(0.001)


@contextlib.contextmanager
def filled(folder):
    with (folder / "ballast").open("wb", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    (folder / "ballast").unlink()


class Campaign:
    def __init__(self, rig, launchers, seed):
        self.rig, self.launchers, self.random = rig, launchers, random.Random(seed)

    def stub(self):
        return scheduler(self.rig, self.random.choice(NODES))

    def job(self):
        def answer():
            with contextlib.suppress(grpc.RpcError):
                return scheduler(self.rig).GetJob(pb.JobRequest(job="job"), timeout=10)

        return wait_until(answer, "the job's state", RECOVERY_SECONDS)

    def until(self, condition, what):
        return self.launchers.wait_until(condition, what, RECOVERY_SECONDS)

    def request(self):
        mesh, count = self.random.choice(LAYOUTS)
        each = "0-1" if "," in mesh else "0"
        devices = ",".join(f"{node}:{each}" for node in self.random.sample(NODES, count))
        return pb.RescaleRequest(job="job", mesh=mesh, devices=devices, deadline={"seconds": 20})

    def reach(self, phase, request):
        """Returns as soon as the job is in that phase."""
        if phase == "save":
            (self.rig.dir / "saving").unlink(missing_ok=True)
            spin_until((self.rig.dir / "saving").exists, "a save")
        elif phase == "copy":
            states = self.stub().WatchJob(pb.JobRequest(job="job"), timeout=RECOVERY_SECONDS)
            first = next(states).latest_step
            next(job for job in states if job.latest_step != first)
            states.cancel()
        elif phase == "persist":
            spin_until(lambda: any(self.rig.durable.glob("job/*partial*")), "a write to disk")
        else:
            stub = self.stub()
            started = pb.OperationRequest(id=stub.Rescale(request).id)
            states = stub.WatchOperation(started, timeout=RECOVERY_SECONDS)
            next(operation for operation in states if operation.state >= RESCALE_PHASES[phase])
            states.cancel()

    def choose(self, victim, job, request, rescaling):
        """The name of a node or an etcd member, or a worker's process id."""
        own = sorted({rank.node for rank in job.ranks})
        if victim == "worker":
            self.await_loads(job.generation)
            return self.random.choice(read_notes(self.rig.dir, "loaded", job.generation))["pid"]
        if victim == "leader":
            return wait_until(self.rig.leader, "a leader")
        if victim == "coordinator":
            return self.rig.coordinator() or own[0]
        if victim == "receiver" and rescaling:
            new = [place.partition(":")[0] for place in request.devices.split(",")]
            return self.random.choice([node for node in new if node not in own] or new)
        return self.random.choice(own)

    def signal_worker(self, pid, number):
        """It may have left, and its number gone to another process."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if bytes(self.rig.dir) in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, number)

    def inject(self, fault, phase):
        rig, request = self.rig, self.request()
        how, _, victim = fault.partition(" ")
        if how == "flip":
            return self.flip_bytes(phase, request)
        if victim not in VICTIMS:
            victim = self.random.choice(["source", "receiver", "coordinator"])
        name = self.choose(victim, self.job(), request, phase in RESCALE_PHASES)
        process = rig.daemons.get(name) or rig.members.get(name)
        outage = self.random.choice(OUTAGE_SECONDS)

        def send(number):
            if process:
                process.send_signal(number)
            else:
                self.signal_worker(name, number)

        self.reach(phase, request)
        if how == "freeze":
            send(signal.SIGSTOP)
            time.sleep(outage)
            send(signal.SIGCONT)
        elif how in ("kill", "lose"):
            send(signal.SIGKILL)
            if how == "lose":
                self.launchers.kill(name)
                process.wait()
                shutil.rmtree(*(rig.shm / name).iterdir())
            if process:
                process.wait()
                time.sleep(outage - 1)
                (rig.start if name in NODES else rig.start_member)(name)
            if how == "lose":
                self.launchers.start(name)
        elif how == "cut":
            rig.link(name, "down")
            time.sleep(outage)
            rig.link(name, "up")
        elif how == "fill":
            with filled(rig.durable if fault == "fill disk" else rig.shm / name):
                time.sleep(1)
        else:
            self.race()

    def race(self):
        generation = self.job().generation
        calls = []
        for request in self.request(), self.request():
            request.expected_generation = generation
            stub = self.stub()
            calls.append((stub, stub.Rescale.future(request)))
        codes = [call.code() for _, call in calls]
        assert set(codes) <= {grpc.StatusCode.OK, grpc.StatusCode.ABORTED}, codes
        assert codes.count(grpc.StatusCode.OK) <= 1

    def flip_bytes(self, then, request):
        """In one copy of a snapshot that is then loaded."""
        pause = self.rig.dir / "pause"
        pause.touch()

        def resting():
            before = self.job()
            time.sleep(0.5)
            job = self.job()
            return before.latest_step == job.latest_step == job.protected_step and job

        job = self.until(resting, "training to rest")
        for block in labelled_blocks(self.rig, self.random.choice(job.ranks).node):
            with contextlib.suppress(FileNotFoundError):
                for _ in range(8):
                    flip_byte(block, self.random.randrange(block.stat().st_size))
        if then == "rescale":
            request.step = job.latest_step
            self.stub().Rescale(request)
        else:
            self.signal_worker(self.choose("worker", job, request, False), signal.SIGKILL)
        self.until(lambda: self.job().generation > job.generation, "the next generation")
        self.await_loads(self.job().generation)
        pause.unlink()

    def await_loads(self, generation):
        def loaded():
            notes = read_notes(self.rig.dir, "loaded", generation)
            return notes and len(notes) == notes[0]["world"]

        self.until(loaded, f"generation {generation} to load")

    def settle(self):
        """Waits until the job trains, copies and persists, with nothing else under way."""
        since = {}

        def progress():
            job = self.job()
            first = since.setdefault(job.generation, job.latest_step)
            safe = min(job.protected_step, job.durable_step)
            return not job.operation and not job.dead_nodes and safe > first and job

        return self.until(progress, "the job to go on")

    def reload(self):
        """Rescales, so that every rank loads."""

        def rescaled():
            with contextlib.suppress(grpc.RpcError):
                stub = self.stub()
                started = pb.OperationRequest(id=stub.Rescale(self.request(), timeout=30).id)
                *_, last = stub.WatchOperation(started, timeout=RECOVERY_SECONDS)
                return last.state == pb.Operation.SUCCEEDED

        self.until(rescaled, "a rescale to succeed")

    def check(self, before):
        self.settle()
        self.reload()
        after = self.settle()
        assert not (wrong := read_notes(self.rig.dir, "wrong")), wrong
        for generation in range(before.generation + 1, after.generation + 1):
            steps = {note["step"] for note in read_notes(self.rig.dir, "loaded", generation)}
            assert len(steps) <= 1, f"generation {generation} loaded steps {steps}"
            assert min(steps, default=after.latest_step) >= before.protected_step, (steps, before)

        def bounded():
            with contextlib.suppress(FileNotFoundError):
                sizes = [[b.stat().st_size for b in blocks(self.rig, node)] for node in NODES]
                return max(map(sum, sizes)) < 16 * STATE_BYTES

        self.until(bounded, "old blocks to be freed")
        return after


def run(catalog, count, seed):
    """Returns how often each fault was injected."""
    faults = every_fault(catalog)
    random.Random(seed).shuffle(faults)
    injected = collections.Counter()
    with Rig(catalog) as rig:
        durable = rig.durable / "job"
        rig.create_job("job", "tp=2", "n0:0,n1:0", SPEC, "--copies=2", "--durable", durable)
        command = [sys.executable, "-m", "tests.cluster.model_worker", rig.dir]
        with Launchers(rig, "job", command, max_restarts=1000) as launchers:
            campaign = Campaign(rig, launchers, seed)
            job = campaign.settle()
            for number, (fault, phase) in zip(range(count), itertools.cycle(faults), strict=False):
                print(f"{number + 1}: {fault}, in {phase}, at step {job.latest_step}", flush=True)
                try:
                    campaign.inject(fault, phase)
                    job = campaign.check(job)
                except BaseException:
                    print(rig.ctl("job", "history", "job")["operations"][-3:], campaign.job())
                    raise
                injected[fault] += 1
        rig.ctl("job", "delete", "job")
        wait_until(lambda: not any(blocks(rig, node) for node in NODES), "all memory to be freed")
        assert not [key for key in rig.entries() if key.startswith("ptc/job")]
    return injected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", choices=["sqlite", "etcd"], default="etcd")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    survived = run(options.catalog, options.faults, options.seed)
    print(f"Survived {survived.total()} faults: {dict(survived)}")
