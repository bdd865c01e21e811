"""Times the pause of a rescale, beside dcp.save, a torchrun relaunch and dcp.load.

Run it from the repository's root: build/venv/bin/python -m tests.bench.pause
The pause lasts from the end of the last old step to the end of the first new one, less an ordinary
new step. The job goes from dp=2 on n0 and n1 to dp=2,tp=2 on n1 and n2. DCP's files go to tmpfs.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from typing import NamedTuple

from tests.cluster.harness import ROOT, Cluster, free_port
from tests.cluster.launchers import ENVIRONMENT, Launchers


class Model(NamedTuple):
    layers: int
    width: int
    global_batch: int

    def flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self._asdict().items()]


MODELS = {"demo": Model(4, 96, 16), "1.5GB": Model(12, 936, 2)}
WORKER = ROOT / "tests/bench/pause_worker.py"
RELAUNCH, WITHOUT_EARLY, EARLY = "DCP and torchrun", "ptc", "ptc, early=True"
LIMITS = {WITHOUT_EARLY: 0.5, EARLY: 0.25}
STAGES = ("save", "move", "start", "build", "load", "first step")
OLD_STEPS, NEW_STEPS = 5, 6


def read_marks(folder):
    """The times of each mark, for each start of rank 0 in turn."""
    starts = []
    for path in folder.glob("marks-*"):
        marks = {}
        for name, time in map(str.split, path.read_text().split("\n")[:-1]):
            marks.setdefault(name, []).append(float(time))
        starts += [marks] if marks else []
    return sorted(starts, key=lambda marks: marks["joined"])


def steps_of(folder, start):
    starts = read_marks(folder)
    return len(starts[start].get("step", [])) if start < len(starts) else 0


def stages(folder, save_seconds, move_seconds):
    """Divides the pause. What the new workers did before the state had moved costs nothing."""
    old, new = read_marks(folder)
    ordinary = statistics.median(b - a for a, b in itertools.pairwise(new["step"][:NEW_STEPS]))
    began = old["step"][-1]
    saved = began + save_seconds
    ends = [began, saved, saved + move_seconds, *(new[n][0] for n in ("joined", "built", "loaded"))]
    ends = [*itertools.accumulate(ends, max), new["step"][0] - ordinary]
    seconds = dict(zip(STAGES, (b - a for a, b in itertools.pairwise(ends)), strict=True))
    return {**seconds, "pause": ends[-1] - began, "ordinary step": ordinary}


def with_relaunch(cluster, folder, model):
    checkpoint = cluster.shm / "checkpoint"
    for ranks, tp, steps in (2, 1, OLD_STEPS), (4, 2, NEW_STEPS):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        flags = [*model.flags(), f"--checkpoint={checkpoint}", f"--tp={tp}", f"--steps={steps}"]
        subprocess.run(
            [sys.executable, *torchrun, f"--master-port={free_port()}", WORKER, folder, *flags],
            env=os.environ | ENVIRONMENT,
            check=True,
        )
    shutil.rmtree(checkpoint)
    old, _ = read_marks(folder)
    return stages(folder, old["saved"][0] - old["step"][-1], 0)


def with_ptc(cluster, folder, model, flags):
    job = folder.name
    spec = json.loads((ROOT / "client/examples/gpt/spec.json").read_text())
    spec["layers"]["count"] = model.layers
    cluster.create_job(job, "dp=2", "n0:0,n1:0", spec)
    batch = f"--global-batch={model.global_batch}"
    cluster.ctl("dataset", "add", job, "text", folder / "text.txt", batch, "--epochs=10000")
    command = [sys.executable, WORKER, folder, *model.flags(), *flags]
    with Launchers(cluster, job, command) as launchers:
        launchers.wait_until(lambda: steps_of(folder, 0) >= OLD_STEPS, "the old steps")
        rescale = cluster.ctl("rescale", job, "--mesh=dp=2,tp=2", "--devices=n1:0-1,n2:0-1")
        launchers.wait_until(lambda: steps_of(folder, 1) >= NEW_STEPS, "the new steps")
        cluster.ctl("rescale", job, "--devices=none")
    cluster.ctl("job", "delete", job)
    save_seconds = rescale["save_seconds"]
    return stages(folder, save_seconds, rescale["switch_seconds"] - save_seconds)


def measure(model):
    methods = {
        RELAUNCH: lambda cluster, folder: with_relaunch(cluster, folder, model),
        WITHOUT_EARLY: lambda cluster, folder: with_ptc(cluster, folder, model, []),
        EARLY: lambda cluster, folder: with_ptc(cluster, folder, model, ["--early"]),
    }
    results = {}
    with Cluster(nodes=3, mount=True) as cluster:
        for number, (name, method) in enumerate(methods.items()):
            folder = cluster.data / f"job{number}"
            folder.mkdir()
            lines = (f"{n} squared is {n * n}\n" for n in range(1024))
            (folder / "text.txt").write_text("".join(lines))
            results[name] = method(cluster, folder)
    return results


def medians(runs):
    """Of each figure. A ratio is of two pauses of the same run."""
    for run in runs:
        for figures in run.values():
            figures["ratio"] = figures["pause"] / run[RELAUNCH]["pause"]
    return {
        method: {key: statistics.median(run[method][key] for run in runs) for key in figures}
        for method, figures in runs[0].items()
    }


def print_table(name, results):
    columns = (*STAGES, "pause", "ratio", "ordinary step")
    print(f"{name + ', seconds':18}", *(f"{column:>6}" for column in columns), sep="  ")
    for method, figures in results.items():
        cells = (f"{figures[column]:{max(len(column), 6)}.2f}" for column in columns)
        print(f"{method:18}", *cells, sep="  ")
    for method, limit in LIMITS.items():
        verdict = "within" if results[method]["ratio"] <= limit else "OVER"
        print(f"{method}: {verdict} the limit of {limit} times the relaunch")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, each")
    parser.add_argument("--repetitions", type=int, default=1)
    options = parser.parse_args()
    within = True
    for name in options.model or MODELS:
        logs = io.StringIO()
        try:
            with contextlib.redirect_stdout(logs):
                runs = [measure(MODELS[name]) for _ in range(options.repetitions)]
        except BaseException:
            print(logs.getvalue(), file=sys.stderr)
            raise
        print_table(name, results := medians(runs))
        within &= all(results[method]["ratio"] <= limit for method, limit in LIMITS.items())
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
