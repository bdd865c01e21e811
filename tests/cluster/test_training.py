"""The example trains under `ptcctl run`, through rescales and failures, as if nothing happened."""

import contextlib
import importlib
import itertools
import shutil
import signal

import pytest

from tests.cluster.harness import ROOT, Cluster
from tests.cluster.launchers import Launchers
from tests.cluster.openmp import remove_openmp_files
from tests.frameworks.rig import forking_python

DEMO = ROOT / "client/examples/demo"
TINY = ["--device=cpu", "--layers=2", "--width=24", "--save-steps=2"]
# No number of data ranks here divides it.
GLOBAL_BATCH = 7
STEPS_PER_GENERATION = 3


@pytest.fixture(scope="module")
def checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(DEMO)
        return importlib.import_module("checks")


@pytest.fixture(scope="module")
def python():
    with forking_python("torch.distributed.pipelining") as command:
        yield command


class Job:
    """The example, on the cluster's text. `flags` are those of the workers that start next."""

    def __init__(self, cluster, python, checks, name, mesh, devices, *options):
        self.cluster, self.name, self._python, self._checks = cluster, name, python, checks
        self.records = cluster.dir / f"{name}-records"
        self.records.mkdir()
        text = cluster.data / "squares.txt"
        if not text.exists():
            text.write_text("".join(f"{n} squared is {n * n}\n" for n in range(500)))
        cluster.ctl("job", "create", name, "--mesh", mesh, "--devices", devices, *options)
        batch = f"--global-batch={GLOBAL_BATCH}"
        cluster.ctl("dataset", "add", name, "text", text, batch, "--epochs=1000")

    def flags(self, *flags):
        (self.records / "flags").write_text(" ".join(["--steps=100000", *TINY, *flags]))

    @contextlib.contextmanager
    def running(self, **options):
        worker = [*self._python, DEMO / "worker.py", self.records]
        command = ["sh", "-c", 'exec "$@" $(cat "$0")', self.records / "flags", *worker]
        try:
            with Launchers(self.cluster, self.name, command, **options) as self.launchers:
                yield
        finally:
            for note in self.records.glob("*.pid"):
                remove_openmp_files(note.stem)

    def show(self):
        return self.cluster.ctl("job", "show", self.name)

    def steps(self, generation=None):
        return self._checks.read_steps(self.records, generation)

    def train(self, generation):
        self.launchers.wait_until(
            lambda: len(self.steps(generation)) >= STEPS_PER_GENERATION, f"generation {generation}"
        )

    def states(self, event, shown):
        def of_all_ranks():
            records = self._checks.read_records(self.records, event, shown["generation"])
            return len(records) == len(shown["ranks"]) and records

        return self.launchers.wait_until(of_all_ranks, f"the ranks that {event}")

    def suspend(self):
        self.cluster.ctl("rescale", self.name, "--devices=none")

    def unchanged(self, last_step):
        """The steps of the same training on one device."""
        device = f"{min(self.cluster.daemons)}:9"
        twin = Job(self.cluster, self._python, self._checks, "unchanged", "dp=1", device)
        twin.flags(f"--steps={last_step}")
        with twin.running():
            twin.launchers.wait_for_end()
        shown = twin.show()
        assert (shown["state"], shown["latest_step"]) == ("finished", last_step)
        return twin.steps()


def test_one_model_goes_through_every_kind_of_parallelism(python, checks):
    layouts = [
        ("dp=2", "n0:0,n1:0", "--ddp"),
        ("dp=3", "n0:0,n1:0,n2:0", "--early"),
        ("tp=3", "n1:0-1,n2:0", ""),
        ("dp=2,tp=2", "n0:0-1,n2:0-1", "--early"),
        ("pp=2", "n0:0,n1:0", ""),
        ("pp=2,dp=2,tp=2", "n1:0-3,n2:0-3", "--early"),
        ("dp=3", "n0:0-2", "--ddp"),
    ]
    with Cluster(nodes=3, mount=True) as cluster:
        job = Job(cluster, python, checks, "gpt", *layouts[0][:2])
        job.flags(layouts[0][2])
        with job.running():
            old = job.show()
            job.train(old["generation"])
            for mesh, devices, flag in layouts[1:]:
                job.flags(flag)
                rescale = cluster.ctl("rescale", "gpt", "--mesh", mesh, "--devices", devices)
                new = job.show()
                job.train(new["generation"])
                left, loaded = job.states("left", old), job.states("loaded", new)
                # Each parameter with its two moments and its step, and the plain values.
                assert checks.check_state(left, loaded, rescale["step"]) > 25 * 4
                old = new
            job.suspend()
        steps = job.steps()
        unchanged = job.unchanged(steps[-1]["step"])
    checks.check_losses(steps, unchanged)
    checks.check_gradients(steps, unchanged)


def test_training_goes_on_by_itself_without_a_node_and_its_memory(python, checks):
    with Cluster(nodes=3, mount=True) as cluster:
        # FSDP2 keeps no replica, so only the daemons' copies have n2's third of the state.
        job = Job(cluster, python, checks, "gpt", "dp=3", "n0:0,n1:0,n2:0", "--on-node-loss=shrink")
        job.flags()
        with job.running(max_restarts=3):
            first = job.show()["generation"]
            protected = job.launchers.wait_until(lambda: job.show()["protected_step"], "copies")
            job.launchers.kill("n2")
            cluster.stop("n2", signal.SIGKILL)
            shutil.rmtree(cluster.shm / "n2")

            def shrunk():
                shown = job.show()
                return (
                    len(shown["ranks"]) == 2 and len(job.steps(shown["generation"])) > 2 and shown
                )

            last = job.launchers.wait_until(shrunk, "training on two nodes")
            job.suspend()
        assert {place["node"] for place in last["ranks"]} == {"n0", "n1"}
        before, after = job.steps(first), job.steps(last["generation"])
        assert protected < after[0]["step"] <= before[-1]["step"] + 1
        steps = [*itertools.takewhile(lambda s: s["step"] < after[0]["step"], before), *after]
        unchanged = job.unchanged(steps[-1]["step"])
    checks.check_losses(steps, unchanged)
    checks.check_gradients(steps, unchanged)
