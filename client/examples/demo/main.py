"""Rescales a training job across four daemons, and checks that it trains on unchanged."""

import argparse
import itertools
import math
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import checks
from checks import Record
from cluster import Cluster, local_cluster
from launcher import launch
from processes import DemoError, Interrupted


class Allocation(NamedTuple):
    mesh: str
    devices: str


EXAMPLE = Path(__file__).resolve().parents[1] / "gpt"
NODES = ("n0", "n1", "n2", "n3")
ALLOCATIONS = (
    Allocation("dp=2", "n0:0,n1:0"),
    Allocation("tp=2,dp=2", "n1:0-1,n2:0-1"),
    Allocation("pp=2,tp=2", "n2:0-1,n3:0-1"),
    Allocation("dp=1", "n3:0"),
)
GLOBAL_BATCH = 16
# A generation is asked to stop after this many steps, and takes a few more until it does.
STEPS_PER_GENERATION = 6
MAX_STEPS = 2000


class Generation:
    """Starts the workers of a job's current generation, and follows their reports."""

    def __init__(self, cluster: Cluster, job: str, last_step: int) -> None:
        self._processes = cluster.processes
        number = cluster.ctl("job", "show", job)["generation"]
        self._reports = cluster.folder / f"{job}-{number}-reports"
        self._reports.mkdir()
        script = [str(EXAMPLE / "train.py"), f"--steps={last_step}", f"--report={self._reports}"]
        self._workers = launch(cluster, job, script, cluster.folder / "workers")

    def records(self, event: str) -> list[Record]:
        return checks.read_records(self._reports, event)

    def wait_for_steps(self, count: int) -> None:
        self._processes.wait_until(lambda: len(self.records("step")) >= count, f"{count} steps")

    def wait_for_exit(self) -> None:
        self._processes.wait_until(
            lambda: all(worker.ended() for worker in self._workers), "the workers to exit"
        )


def create_job(cluster: Cluster, job: str, text: Path, epochs: int) -> None:
    mesh, devices = ALLOCATIONS[0]
    spec = EXAMPLE / "spec.json"
    cluster.ctl("job", "create", job, f"--mesh={mesh}", f"--devices={devices}", f"--spec={spec}")
    flags = ["--format=text", f"--global-batch={GLOBAL_BATCH}", f"--epochs={epochs}"]
    cluster.ctl("dataset", "add", job, "text", text, *flags)


def train_with_rescales(cluster: Cluster, job: str) -> tuple[list[Record], list[list[str]]]:
    """Returns the records of all steps, and a row of the table for each rescale."""
    say(f"Training with {ALLOCATIONS[0].mesh} on {ALLOCATIONS[0].devices}")
    old = Generation(cluster, job, MAX_STEPS)
    old.wait_for_steps(STEPS_PER_GENERATION)
    steps, rows = [], []
    for before, after in itertools.pairwise(ALLOCATIONS):
        arguments = ["rescale", job, "--mesh", after.mesh, "--devices", after.devices]
        say(f"$ ptcctl {' '.join(arguments)}")
        rescale = cluster.ctl(*arguments)
        step = rescale["step"]
        last_step = step + STEPS_PER_GENERATION if after == ALLOCATIONS[-1] else MAX_STEPS
        new = Generation(cluster, job, last_step)
        old.wait_for_exit()
        new.wait_for_steps(STEPS_PER_GENERATION)
        checks.check_traffic(rescale)
        entries = checks.check_state(old.records("left"), new.records("loaded"), step)
        say(f"  step {step}: all {entries} tensors and values are bit-exact; training goes on")
        steps += old.records("step")
        rows.append(
            [
                f"{before.mesh} -> {after.mesh}",
                f"{step}",
                f"{rescale['moved_bytes']:,}",
                f"{rescale['full_reload_bytes']:,}",
                f"{rescale['switch_seconds']:.2f} s",
                f"{pause_seconds(steps[-1], new.records('step')):.1f} s",
            ]
        )
        old = new
    old.wait_for_exit()
    return steps + old.records("step"), rows


def pause_seconds(last_old_step: Record, new_steps: list[Record]) -> float:
    """From the end of the last old step to the end of the first new one, less an ordinary step."""
    ends = [record["time"] for record in new_steps]
    ordinary = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    return float(ends[0] - last_old_step["time"] - ordinary)


def print_table(rows: list[list[str]]) -> None:
    table = [["change", "at step", "bytes moved", "full reload", "switch", "pause"], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("")
    for first, *rest in table:
        say("   ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    say(
        "\nEach rescale moved exactly the bytes that it planned. The switch is ptcd's share of the"
        "\npause: saving, moving and committing. The rest is the new workers starting PyTorch.\n"
    )


def epochs_needed(text: Path) -> int:
    """Enough that the job cannot run out of samples, however short the text is."""
    wanted = MAX_STEPS * GLOBAL_BATCH
    lines = 0
    try:
        for path in filter(Path.is_file, text.iterdir()) if text.is_dir() else [text]:
            with path.open("rb") as file:
                lines += sum(1 for line in itertools.islice(file, wanted) if line.strip())
    except OSError as error:
        raise DemoError(f"cannot read {error.filename}: {error.strerror}") from None
    if lines == 0:
        raise DemoError(f"{text} has no lines of text")
    return math.ceil(wanted / lines)


def run(text: Path, catalog: str | None) -> None:
    epochs = epochs_needed(text)
    with local_cluster(NODES, catalog, text if text.is_dir() else text.parent) as cluster:
        say(f"Started {len(NODES)} daemons, with their files in {cluster.folder}")
        say(f"The text is {text}, read through each node's mount")
        # The workers' current and temporary folder, where a checkpoint would land.
        (cluster.folder / "workers").mkdir()
        create_job(cluster, "gpt", text, epochs)
        rescaled, rows = train_with_rescales(cluster, "gpt")
        print_table(rows)

        say(f"Training the same {len(rescaled)} steps with {ALLOCATIONS[0].mesh}, never rescaled")
        cluster.ctl("job", "delete", "gpt")
        create_job(cluster, "unchanged", text, epochs)
        unchanged = Generation(cluster, "unchanged", rescaled[-1]["step"])
        unchanged.wait_for_exit()
        gap = checks.check_losses(rescaled, unchanged.records("step"))
        checks.check_no_files(cluster.folder / "workers")
    say(f"The loss went from {rescaled[0]['loss']:.4f} to {rescaled[-1]['loss']:.4f}")
    say(f"Largest difference between the runs: {gap:.1e} (limit {checks.LOSS_TOLERANCE:.0e})")
    say("PASSED, with no checkpoint file written")


def say(line: str) -> None:
    print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo.sh", description=__doc__)
    parser.add_argument(
        "text",
        nargs="?",
        type=Path,
        default=Path("/usr/share/common-licenses"),
        help="a text file, or a folder of them, with one sample a line (default: %(default)s)",
    )
    parser.add_argument("--catalog", help="such as etcd://HOST:PORT (default: a new SQLite file)")
    options = parser.parse_args()
    try:
        run(options.text.resolve(), options.catalog)
    except (DemoError, OSError) as error:
        print(f"demo: FAILED: {error}", file=sys.stderr)
        return 1
    except Interrupted as interrupt:
        print(f"demo: {interrupt}", file=sys.stderr)
        return interrupt.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
