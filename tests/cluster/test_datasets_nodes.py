"""Datasets across real daemons: rescales, crashes, and nodes that lack the files."""

import contextlib
import errno
import json
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster.harness import PTCCTL, Cluster, wait_until
from tests.cluster.model_job import Ranks

pytestmark = pytest.mark.skipif(
    not os.access("/dev/fuse", os.R_OK | os.W_OK) and "CI" not in os.environ,
    reason="cannot open /dev/fuse",
)


def write_lines(path, count, width=20):
    lines = [f"{path.name} {number} ".ljust(width, "x") + "\n" for number in range(count)]
    path.write_text("".join(lines))
    return lines


def current(cluster, node):
    return cluster.mount(node) / "job" / "data" / "d" / "current"


def ids_of(folder):
    return [int(n) for part in sorted(folder.glob("*.ids")) for n in part.read_text().split()]


def check_rank(folder, lines):
    text = "".join(part.read_text() for part in sorted(folder.glob("*.txt")))
    assert text
    assert text.splitlines(keepends=True) == [lines[number] for number in ids_of(folder)]


def test_every_node_shows_a_rescale_at_once_and_the_order_stays():
    with Cluster(nodes=2, mount=True) as cluster:
        lines = write_lines(cluster.data / "a.txt", 105)
        cluster.create_job("job", "dp=2", "n0:0-1")
        cluster.ctl("dataset", "add", "job", "d", cluster.data, "--global-batch", 10)
        before = [ids_of(current(cluster, "n1") / f"dp-{rank}") for rank in range(2)]
        with open(current(cluster, "n1") / "dp-0" / "step-00000000.txt") as old:
            cluster.ctl("rescale", "job", "--devices", "n0:0-4,n1:0-4")
            assert json.loads((current(cluster, "n1") / "meta.json").read_text())["dp_size"] == 10
            assert list(old) == [lines[number] for number in before[0]]
        for rank in range(10):
            folder = current(cluster, f"n{rank // 5}") / f"dp-{rank}"
            check_rank(folder, lines)
            assert ids_of(folder) == before[rank // 5][rank % 5 :: 5]


def test_ranks_beyond_the_global_batch_have_empty_shares():
    with Cluster(nodes=2, mount=True) as cluster:
        lines = write_lines(cluster.data / "a.txt", 20)
        durable = cluster.data / "durable"
        cluster.create_job("job", "dp=3", "n0:0-2", None, "--durable", durable)
        order = [
            "--global-batch=2",
            "--global-batch-at=2:5",
            "--global-batch-at=4:1",
            "--no-shuffle",
        ]
        cluster.ctl("dataset", "add", "job", "d", cluster.data / "a.txt", *order)
        (warning,) = cluster.ctl("job", "show", "job")["warnings"]
        assert "batch of 2 at step 0, so 1 of 3 data ranks get no sample" in warning
        shares = [[0, 2, 4, 5, 9, 10, *range(14, 20)], [1, 3, 6, 7, 11, 12], [8, 13]]
        for rank, share in enumerate(shares):
            check_rank(folder := current(cluster, "n0") / f"dp-{rank}", lines)
            assert ids_of(folder) == share

        with Ranks(cluster) as ranks, pytest.warns(RuntimeWarning, match="no sample"):
            for job in ranks:
                job.save(3, {"step": 3})
        wait_until(lambda: cluster.ctl("job", "show", "job")["durable_step"] == 3, "the folder")
        cluster.ctl("rescale", "job", "--devices", "n0:0-2,n1:0-2")
        cluster.create_job("copy", "dp=6", "n0:3-8", None, "--from", durable)
        for job in ("job", "copy"):
            root = cluster.mount("n1") / job / "data/d/current"
            shares = [ids_of(root / f"dp-{rank}") for rank in range(6)]
            assert shares == [[9, *range(14, 20)], [10], [11], [12], [13], []]
            assert {path.name: path.read_bytes() for path in (root / "dp-5").iterdir()} == {
                f"step-00000003.{kind}": b"" for kind in ("ids", "offsets", "txt")
            }


def test_a_killed_daemon_clears_its_mount_and_serves_the_same_bytes():
    with Cluster(mount=True) as cluster:
        write_lines(cluster.data / "a.txt", 100)
        cluster.create_job("job", "dp=1", "n0:0")
        cluster.ctl("dataset", "add", "job", "d", cluster.data, "--global-batch", 4)
        part = (current(cluster, "n0") / "dp-0" / "step-00000000.txt").resolve()
        held = os.open(part, os.O_RDONLY)
        before = os.read(held, 1 << 20)
        cluster.stop("n0", signal.SIGKILL)
        cluster.start("n0")
        assert part.read_bytes() == before
        with contextlib.suppress(OSError):  # Its mount is dead.
            os.close(held)


def test_a_node_reads_what_it_lacks_from_the_nodes_that_have_it(tmp_path):
    with Cluster(nodes=0, mount=True) as cluster:
        # A folder that is not among a node's data roots is as good as absent there.
        folders = [tmp_path / "a", tmp_path / "b"]
        lines = write_lines(cluster.data / "everywhere.txt", 50)
        for folder in folders:
            folder.mkdir()
            lines += write_lines(folder / f"{folder.name}.txt", 1000, width=4000)
        cluster.start("n0", f"--data-root={tmp_path}")
        cluster.start("n1")
        cluster.create_job("job", "dp=4", "n1:0-3")
        cluster.ctl("dataset", "add", "job", "d", cluster.data, *folders, "--global-batch", 4)
        ranks = [current(cluster, "n1") / f"dp-{rank}" for rank in range(4)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda folder: check_rank(folder, lines), ranks[:2]))

        # Now no node has both folders, and one has the index.
        cluster.stop("n0")
        cluster.start("n0", f"--data-root={folders[0]}")
        cluster.start("n2", f"--data-root={folders[1]}")
        check_rank(ranks[2], lines)

        cluster.stop("n2")
        with pytest.raises(OSError) as error:
            check_rank(ranks[3], lines)
        assert error.value.errno == errno.EIO
        assert "b.txt" in cluster.log("n1")


def test_a_billion_records_are_served_without_an_index():
    with Cluster(mount=True) as cluster:
        with open(cluster.data / "sparse.bin", "wb") as file:
            file.truncate(64 * 10**9)
        cluster.create_job("job", "dp=8", "n0:0-7")
        flags = ["--record-bytes", 64, "--global-batch", 1000]
        assert cluster.ctl("dataset", "add", "job", "d", cluster.data, *flags)["samples"] == 10**9
        last = max((current(cluster, "n0") / "dp-7").glob("*.ids"))
        ids = {int(number) for number in last.read_text().split()}
        assert max(ids) > 0.99 * 10**9
        assert last.with_suffix(".bin").read_bytes() == bytes(64 * len(ids))
        assert sum(f.stat().st_size for f in (cluster.dir / "n0" / "indexes").iterdir()) < 4096


def open_indexes(cluster):
    paths = []
    for descriptor in Path(f"/proc/{cluster.daemons['n0'].pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(os.readlink(descriptor))
    return [path for path in paths if "/indexes/" in path]


@pytest.mark.parametrize("stopped", ["ptcd", "ptcctl"])
def test_a_terminal_shows_indexing_which_ends_when_either_side_is_stopped(stopped):
    with Cluster() as cluster:
        write_lines(cluster.data / "a.txt", 20_000, width=400)
        cluster.create_job("job", "dp=1", "n0:0")
        # Named again and again, the file makes 80 GB to read.
        (cluster.data / "all").mkdir()
        for number in range(250):
            (cluster.data / "all" / f"{number}.txt").symlink_to(cluster.data / "a.txt")
        command = [PTCCTL, "--endpoint", cluster.endpoint(), "dataset", "add", "job", "d"]
        command += [*[cluster.data / "all"] * 40, "--global-batch", "1"]
        screen, terminal = pty.openpty()
        with subprocess.Popen(command, stderr=terminal) as ptcctl, open(screen, "rb", 0) as output:
            os.close(terminal)
            wait_until(lambda: b"Indexing [" in output.read(4096), "the progress bar")
            assert open_indexes(cluster)
            if stopped == "ptcd":
                assert cluster.stop("n0") == 0
            else:
                ptcctl.send_signal(signal.SIGINT)
                wait_until(lambda: not open_indexes(cluster), "indexing to end")
                assert cluster.ctl("job", "show", "job")["datasets"] == []
            assert ptcctl.wait(timeout=30) != 0
        assert not list((cluster.dir / "n0" / "indexes").iterdir())
