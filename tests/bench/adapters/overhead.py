"""Times a step that saves nothing, with each adapter and with its stock framework.

Run it from the repository's root: python -m tests.bench.adapters.overhead [ADAPTER...]
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.adapters import clock
from tests.cluster.harness import Cluster
from tests.frameworks import rig

HERE = Path(__file__).parent
# The first steps warm up, and the job saves its first.
WARM_UP_STEPS = 5
# Otherwise the page faults of freed and reused tensors make one process 5% slower than the next.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def measure(cluster, python, adapter, options):
    """The seconds of each step of a stock run, and of a job."""
    stock, ours = (
        [*python, HERE / f"{adapter}_steps.py", kind, str(options.steps)] for kind in clock.KINDS
    )
    place = f"n0:0-{options.ranks - 1}", f"dp={options.ranks}"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        clock.make_pipes(folder, options.ranks)
        runs = [
            threads.submit(rig.run_unchanged, stock, Path(folder, "stock"), options.ranks),
            threads.submit(rig.run_elastic, cluster, ours, Path(folder, "ptc"), [], *place),
        ]
        return [list(run.result().numbers("seconds").values())[WARM_UP_STEPS:] for run in runs]


def report(adapter, rounds):
    ratios = [
        statistics.median(ours / stock for stock, ours in zip(*steps, strict=True))
        for steps in rounds
    ]
    stock = statistics.median(seconds for steps, _ in rounds for seconds in steps)
    print(
        f"{adapter}: stock step {1000 * stock:.0f} ms, ratio {statistics.median(ratios):.3f} "
        f"({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )


def main():
    adapters = sorted(path.name.removesuffix("_steps.py") for path in HERE.glob("*_steps.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*", default=[a for a in adapters if a != "torchtitan"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--scale", default="1", help="multiplies the batch")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cluster = Cluster(nodes=1)
    try:
        for adapter in options.adapters:
            # Without a GPU, torchtitan must be imported after the script's stand-ins.
            preload = [] if adapter == "torchtitan" else [f"ptc.integrations.{adapter}"]
            with rig.forking_python(*preload, BATCH_SCALE=options.scale, **KEEP_MEMORY) as python:
                rounds = [measure(cluster, python, adapter, options) for _ in range(options.rounds)]
            report(adapter, rounds)
    finally:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints the daemon's log.
            cluster.close()


if __name__ == "__main__":
    main()
