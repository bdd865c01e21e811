"""Times a step that saves nothing, with each adapter and with its stock framework.

Run it from the repository's root: python -m tests.bench.adapters.overhead [ADAPTER...]
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
from pathlib import Path

from tests.cluster.harness import Cluster
from tests.frameworks import rig

HERE = Path(__file__).parent
# The first steps warm up, and the job saves its first.
WARM_UP_STEPS = 5


def step_seconds(run):
    times = list(run.numbers("time").values())[WARM_UP_STEPS:]
    return [end - begin for begin, end in itertools.pairwise(times)]


def measure(cluster, python, adapter, options):
    """The median step of each run. The two kinds of run take turns, as the machine drifts."""
    command = [*python, HERE / f"{adapter}_steps.py"]
    devices, mesh = f"n0:0-{options.ranks - 1}", f"dp={options.ranks}"
    medians = {"stock": [], "ptc": []}
    for turn in range(options.rounds):
        for mode in sorted(medians, reverse=turn % 2):
            arguments = [*command, mode, str(options.steps)]
            with tempfile.TemporaryDirectory() as name:
                if mode == "stock":
                    run = rig.run_unchanged(arguments, Path(name), options.ranks)
                else:
                    run = rig.run_elastic(cluster, arguments, Path(name), [], devices, mesh)
            medians[mode].append(statistics.median(step_seconds(run)))
    return medians


def main():
    adapters = sorted(path.name.removesuffix("_steps.py") for path in HERE.glob("*_steps.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*", default=[a for a in adapters if a != "torchtitan"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cluster = Cluster(nodes=1)
    try:
        with rig.forking_python() as python:
            for adapter in options.adapters:
                medians = measure(cluster, python, adapter, options)
                ratios = [ours / stock for stock, ours in zip(*medians.values(), strict=True)]
                stock, ours = (1000 * statistics.median(runs) for runs in medians.values())
                print(
                    f"{adapter}: stock {stock:.1f} ms, ptc {ours:.1f} ms, ratio "
                    f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
                    flush=True,
                )
    finally:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints the daemon's log.
            cluster.close()


if __name__ == "__main__":
    main()
