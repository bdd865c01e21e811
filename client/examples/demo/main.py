"""Rescales a training job across four daemons, and checks that it trains on unchanged."""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import NamedTuple

import checks
from checks import Record
from cluster import Cluster, local_cluster
from processes import DemoError, Interrupted
from run import Run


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
# A rescale begins after this many steps. Training goes on until the next workers are ready.
STEPS_PER_GENERATION = 6
MAX_STEPS = 20000


def create_job(cluster: Cluster, job: str, text: Path, epochs: int) -> None:
    mesh, devices = ALLOCATIONS[0]
    spec = EXAMPLE / "spec.json"
    cluster.ctl("job", "create", job, f"--mesh={mesh}", f"--devices={devices}", f"--spec={spec}")
    flags = ["--format=text", f"--global-batch={GLOBAL_BATCH}", f"--epochs={epochs}"]
    cluster.ctl("dataset", "add", job, "text", text, *flags)


def train_with_rescales(cluster: Cluster, job: str) -> tuple[list[Record], list[list[str]]]:
    """Returns the records of all steps, and a row of the table for each rescale."""
    say(f"$ ptcctl run {job} -- python train.py --early   # on each node")
    say(f"Training with {ALLOCATIONS[0].mesh} on {ALLOCATIONS[0].devices}")
    run = Run(cluster, job, MAX_STEPS)
    old = cluster.ctl("job", "show", job)["generation"]
    run.wait_for_steps(old, STEPS_PER_GENERATION)
    rows = []
    for before, after in itertools.pairwise(ALLOCATIONS):
        arguments = ["rescale", job, "--mesh", after.mesh, "--devices", after.devices]
        say(f"$ ptcctl {' '.join(arguments)}")
        rescale = cluster.ctl(*arguments)
        new, step = rescale["generation"], rescale["step"]
        run.wait_for_steps(new, STEPS_PER_GENERATION)
        checks.check_traffic(rescale)
        entries = checks.check_state(run.states("left", old), run.states("loaded", new), step)
        say(f"  step {step}: all {entries} tensors and values are bit-exact; training goes on")
        rows.append(
            [
                f"{before.mesh} -> {after.mesh}",
                f"{step}",
                f"{rescale['moved_bytes']:,}",
                f"{rescale['full_reload_bytes']:,}",
                f"{rescale['switch_seconds']:.2f} s",
                f"{pause_seconds(cluster, job, new):.2f} s",
            ]
        )
        old = new
    say(f"$ ptcctl rescale {job} --devices none")
    cluster.ctl("rescale", job, "--devices", "none")
    run.stop()
    return checks.read_steps(run.records), rows


def pause_seconds(cluster: Cluster, job: str, generation: int) -> float:
    def measured() -> list[float]:
        rescales = cluster.ctl("job", "history", job)["operations"]
        pauses = (r.get("pause_seconds") for r in rescales if r.get("generation") == generation)
        return [pause for pause in pauses if pause is not None]

    return cluster.processes.wait_until(measured, "the pause to be measured", timeout=60)[0]


def print_table(rows: list[list[str]]) -> None:
    table = [["change", "at step", "bytes moved", "full reload", "switch", "pause"], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("")
    for first, *rest in table:
        say("   ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
    say(
        "\nEach rescale moved exactly the bytes that it planned. The pause is the training time"
        "\nthat it cost, this demo's checks included. The switch is ptcd's share of that: saving,"
        "\nmoving and committing.\n"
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
        again = Run(cluster, "unchanged", rescaled[-1]["step"])
        again.wait_for_end()
        unchanged = checks.read_steps(again.records)
        gap = checks.check_losses(rescaled, unchanged)
        checks.check_gradients(rescaled, unchanged)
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
