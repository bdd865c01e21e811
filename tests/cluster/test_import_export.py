"""Weights in and out as safetensors, checked with the safetensors library."""

import json
import os
import pty
import signal
import struct
import subprocess

import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save, save_file

import ptc
from tests.cluster.harness import PTCCTL, ROOT, Cluster, CtlError, wait_until
from tests.cluster.model_job import (
    SPEC,
    STATE_BYTES,
    Ranks,
    assert_same,
    labelled_bytes,
    saved_job,
    whole,
)

SAMPLE = ROOT.parent / "shared" / "samples" / "jfk-codes.safetensors"


@pytest.fixture(scope="module")
def daemons():
    with Cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(daemons):
    """The module's daemons with no job, and `files`, an empty folder that they may use."""
    daemons.files = daemons.data / str(len(os.listdir(daemons.data)))
    daemons.files.mkdir()
    yield daemons
    for job in daemons.ctl("job", "list")["jobs"]:
        daemons.ctl("job", "delete", job["name"])
    for node in daemons.daemons:
        wait_until(lambda node=node: labelled_bytes(daemons, node) == 0, "blocks to be freed")


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_shards(folder, state, count=3):
    weight_map = {}
    for number in range(count):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        names = sorted(state)[number::count]
        save_file({name: state[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": 1}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return index


def imported(cluster, state, mesh="dp=1", devices="n0:0", spec=None, flags=()):
    save_file(state, cluster.files / "in.safetensors")
    cluster.create_job("job", mesh, devices, spec)
    return cluster.ctl("import", "job", cluster.files / "in.safetensors", *flags)


def exported(cluster, *flags, node=None):
    result = cluster.ctl("export", "job", cluster.files / "out", "--overwrite", *flags, node=node)
    return load_file(result["path"])


def test_each_node_imports_only_its_shards_and_the_job_trains_on(cluster):
    result = imported(cluster, whole(0), "pp=2,tp=2", "n0:0-1,n1:0-1", SPEC)
    assert (result["step"], result["size_bytes"], result["notes"]) == (0, STATE_BYTES, [])
    assert cluster.ctl("job", "show", "job")["latest_step"] == 0
    with Ranks(cluster) as ranks:
        ranks.check(0)
        ranks.save(1)
    for node in ("n0", "n1"):
        assert_same(exported(cluster, node=node), whole(1))


def test_a_sharded_folder_is_imported_and_rescaled(cluster):
    write_shards(cluster.files, whole(0))
    cluster.create_job("job", "tp=3", "n0:0-1,n1:0", SPEC)
    cluster.ctl("import", "job", cluster.files)
    cluster.ctl("rescale", "job", "--mesh", "pp=2", "--devices", "n1:0-1")
    with Ranks(cluster) as ranks:
        ranks.check(0)


def test_a_node_that_does_not_see_the_file_reads_it_through_the_one_that_does(tmp_path):
    with Cluster(nodes=0) as cluster:
        cluster.start("n0", f"--data-root={tmp_path}")
        cluster.start("n1")
        save_file(whole(0), tmp_path / "a.safetensors")
        cluster.create_job("job", "tp=2", "n1:0-1", SPEC)
        with pytest.raises(CtlError, match="outside the daemon's data roots"):
            cluster.ctl("import", "job", tmp_path, node="n1")
        cluster.ctl("import", "job", tmp_path, node="n0")
        with Ranks(cluster) as ranks:
            ranks.check(0)


def test_every_dtype_and_odd_shape_comes_back_with_its_bytes(cluster):
    widths = {"BOOL": 1, "F8_E4M3": 1, "F8_E5M2": 1, "BF16": 2, "F16": 2, "U32": 4, "F64": 8}
    shapes = [[], [0], [3, 0, 2], [7], [2, 3, 5]]
    header, end = {"__metadata__": {"a": "b"}}, 0
    for dtype, width in widths.items():  # In an order that leaves most of them unaligned.
        for shape in shapes:
            begin, end = end, end + width * int(np.prod(shape))
            header[f'é "{dtype}"/{shape}'] = entry(shape, begin, end, dtype)
    header["large"] = entry([3, 1_500_001], end, end + 3 * 1_500_001 * 4, "F32")
    content = raw_file(header, np.random.default_rng(1).bytes(header["large"]["data_offsets"][1]))
    (cluster.files / "in.safetensors").write_bytes(content)
    spec = {"rules": [{"match": "", "split": [{"axis": "tp", "dim": -1}]}]}
    cluster.create_job("job", "tp=2", "n0:0,n1:0", spec)
    cluster.ctl("import", "job", cluster.files)
    cluster.ctl("export", "job", cluster.files / "out")
    written = (cluster.files / "out" / "model.safetensors").read_bytes()
    assert dict(deserialize(written)) == dict(deserialize(content))


@pytest.mark.skipif(not SAMPLE.exists(), reason="../shared is absent")
def test_a_file_that_candle_wrote(cluster):
    (cluster.files / SAMPLE.name).write_bytes(SAMPLE.read_bytes())
    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    cluster.ctl("import", "job", cluster.files)
    assert_same(exported(cluster), load_file(SAMPLE))


GOOD = save({"a": np.arange(4, dtype=np.uint8)})
MALFORMED = {
    "empty": (b"", "truncated"),
    "cut header": (GOOD[:20], "truncated.*its header"),
    "cut data": (GOOD[:-1], "truncated.*'a'"),
    "trailing": (GOOD + b"xy", "2 bytes follow the last tensor"),
    "huge header": (struct.pack("<Q", 1 << 63) + b"{}", "header claims"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "zip": (b"PK\3\4" + bytes(60), "torch.save"),
    "not json": (raw_file(b"{]"), "not valid JSON"),
    "no tensors": (raw_file({}), "holds no tensors"),
    "twice": (raw_file(b'{"a": {}, "a": {}}'), "a: this key is given twice"),
    "hole": (raw_file({"a": entry([2], 1, 3)}, bytes(3)), "1 bytes before 'a' belong to no"),
    "overlap": (raw_file({"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, bytes(3)), "'b' overlaps"),
    "size": (raw_file({"a": entry([3], 0, 4, "F32")}, bytes(4)), "takes 12 bytes"),
    "negative": (raw_file({"a": entry([-1], 0, 0)}), r"a\.shape\[0\]"),
    "overflow": (raw_file({"a": entry([1 << 32, 1 << 32], 0, 0)}), "a: shape"),
    "sub-byte": (raw_file({"a": entry([2], 0, 1, "F4")}, bytes(1)), "dtype 'F4'"),
    "name": (raw_file({"a\n": entry([1], 0, 1)}, bytes(1)), "not a valid name"),
}


def test_malformed_files_are_refused_by_name_and_change_nothing(cluster):
    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    before = cluster.ctl("job", "show", "job")
    for name, (content, message) in MALFORMED.items():
        path = cluster.files / f"{name}.safetensors"
        path.write_bytes(content)
        with pytest.raises(CtlError, match=message) as error:
            cluster.ctl("import", "job", path)
        assert str(path) in str(error.value)
    assert cluster.ctl("job", "show", "job") == before


def test_incomplete_folders_are_refused(cluster):
    cluster.create_job("job", "dp=1", "n0:0", SPEC)

    def refused(message, path=cluster.files):
        with pytest.raises(CtlError, match=message):
            cluster.ctl("import", "job", path)

    refused("No such file", cluster.files / "absent")
    (cluster.files / "pytorch_model.bin").touch()
    refused("has no safetensors file; convert pytorch_model.bin")
    index = write_shards(cluster.files, whole(0), 2)
    index_path = cluster.files / "model.safetensors.index.json"
    first, second = sorted(cluster.files.glob("*.safetensors"))
    index_path.write_text(json.dumps({"weight_map": index["weight_map"] | {"x": first.name}}))
    refused(f"puts 'x' in {first.name}, which lacks it")
    index_path.write_text(json.dumps({"weight_map": {"x": "../../../../etc/passwd"}}))
    refused("outside the daemon's data roots")
    index_path.write_text(json.dumps(index))
    save_file(whole(0), second)
    refused("is in both")
    second.unlink()
    refused(f"cannot open .*{second.name}")
    index_path.unlink()
    refused("but not its model.safetensors.index.json")
    save_file({"embed": np.zeros((37, 24), np.float16)}, first)
    refused(r"'embed' is F16 \[37, 24\] in .*, but I32 \[37, 24\] in the job's spec", first)
    assert cluster.ctl("job", "show", "job")["latest_step"] is None


def test_import_never_replaces_a_snapshot(cluster):
    saved_job(cluster, "dp=1", "n0:0", step=4)
    save_file(whole(0), cluster.files / "a.safetensors")
    with pytest.raises(CtlError, match="already has a snapshot, of step 4"):
        cluster.ctl("import", "job", cluster.files)
    assert_same(exported(cluster), whole(4))


def test_an_import_that_does_not_fit_one_node_frees_the_others():
    with Cluster(nodes=1) as cluster:
        cluster.start("n1", "--memory=512KiB")
        save_file(whole(0), cluster.data / "a.safetensors")
        cluster.create_job("job", "dp=2", "n0:0,n1:0", SPEC)
        with pytest.raises(CtlError, match="node 'n1'"):
            cluster.ctl("import", "job", cluster.data)
        wait_until(lambda: labelled_bytes(cluster, "n0") == 0, "n0 to free its share")
        cluster.ctl("rescale", "job", "--devices", "n0:0")
        cluster.ctl("import", "job", cluster.data)
        with Ranks(cluster) as ranks:
            ranks.check(0)


def vocabulary_spec(pad):
    return {"rules": [{"match": "embed", "split": [{"axis": "tp", "dim": 0, "pad": pad}]}]}


def test_vocabulary_padding_is_kept_and_only_added_rows_are_zero(cluster):
    rows = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
    imported(cluster, {"embed": rows}, spec=vocabulary_spec(2))
    # At each step the ranks train the rows that are zero to minus that step.
    for step, (tp, devices, padding) in enumerate(
        [
            (1, "n0:0", [0]),
            (2, "n0:0,n1:0", [-1, 0, 0]),
            (2, "n0:0-1", [-1, -2, -2]),
            (1, "n1:0", [-1]),
        ],
        start=1,
    ):
        cluster.ctl("rescale", "job", "--mesh", f"tp={tp}", "--devices", devices)
        with Ranks(cluster) as ranks:
            shards = [job.load()[1]["embed"] for job in ranks]
            expected = np.concatenate([rows, np.float32([padding, padding]).T])
            np.testing.assert_array_equal(np.concatenate(shards), expected, strict=True)
            for job, shard in zip(ranks, shards, strict=True):
                job.save(step, {"embed": np.where(shard == 0, np.float32(-step), shard)})
            ranks[0].wait(step)
    assert_same(exported(cluster), {"embed": rows})


def test_vocabulary_padding_comes_back_from_a_durable_folder(cluster):
    spec = vocabulary_spec(2) | {"tensors": [{"name": "embed", "dtype": "I64", "shape": [5]}]}
    cluster.create_job("job", "tp=2", "n0:0,n1:0", spec, "--durable", cluster.files, "--copies=2")
    with Ranks(cluster) as ranks:
        for job, rows in zip(ranks, np.arange(1, 9).reshape(2, 4), strict=True):
            job.save(1, {"embed": rows})
        wait_until(lambda: cluster.ctl("job", "show", "job")["durable_step"] == 1, "the folder")
    cluster.ctl("job", "delete", "job")
    cluster.create_job("job", "tp=5", "n0:0-4", None, "--from", cluster.files)
    with Ranks(cluster) as ranks:
        loaded = [job.load()[1]["embed"].tolist() for job in ranks]
    assert loaded == [[1, 2], [3, 4], [5, 6], [7, 8], [0, 0]]


def test_export_leaves_out_the_padding_of_a_vocabulary_that_tp_does_not_divide(cluster):
    spec = vocabulary_spec(1) | {"tensors": [{"name": "embed", "dtype": "I64", "shape": [3, 1]}]}
    cluster.create_job("job", "tp=2", "n0:0,n1:0", spec)
    with Ranks(cluster) as ranks:
        ranks[0].save(1, {"embed": np.array([[1], [2]])})
        ranks[1].save(1, {"embed": np.array([[3], [99]])})
        ranks[0].wait(1)
    assert_same(exported(cluster), {"embed": np.array([[1], [2], [3]])})


def test_prefixes_are_added_and_removed(cluster):
    weights = {"w": np.arange(6.0), "b": np.ones(2)}
    imported(cluster, weights, flags=["--prefix", "model."])
    with ptc.attach("job", rank=0, endpoint=cluster.endpoint()) as job:
        _, state = job.load()
        assert_same(state, {f"model.{name}": array for name, array in weights.items()})
        job.save(7, state | {"optim.m": np.zeros(6), "rng": ptc.PerRank(np.ones(3))})
        job.wait(7)
    assert_same(exported(cluster, "--prefix", "model.", "--step", 7), weights)
    result = cluster.ctl("export", "job", cluster.files / "all" / "of" / "it")
    assert result["notes"] == ["per-rank and serialised values are left out: 'rng'"]
    with safe_open(result["path"], "np") as file:
        assert sorted(file.keys()) == ["model.b", "model.w", "optim.m"]
        assert file.metadata() == {"format": "pt", "job": "job", "step": "7"}


def test_a_missing_prefix_is_pointed_out(cluster):
    spec = {"tensors": [{"name": "model.w", "dtype": "F64", "shape": [2]}]}
    [note] = imported(cluster, {"w": np.ones(2)}, spec=spec)["notes"]
    assert "'model.w'" in note and "--prefix" in note


def test_a_refused_export_writes_nothing(cluster, tmp_path):
    out = cluster.files / "out"

    def refused(message, *flags, folder=out):
        with pytest.raises(CtlError, match=message):
            cluster.ctl("export", "job", folder, *flags)

    cluster.create_job("job", "dp=2", "n0:0,n1:0")
    refused("has no snapshot yet")
    with Ranks(cluster) as ranks:
        for job in ranks:
            job.save(3, {"same": np.ones(2), "differs": np.full(2, job.rank)})
        ranks[0].wait(3)
    refused("different bytes for 'differs'")
    refused("no snapshot of step 2; it has step 3", "--step", 2)
    refused("no tensor's name begins with 'x'", "--prefix", "x")
    assert not out.exists()
    (cluster.files / "link").symlink_to(tmp_path)
    refused("outside the daemon's data roots", "--prefix", "s", folder=cluster.files / "link" / "a")
    assert os.listdir(tmp_path) == []
    out.mkdir()
    (out / "model.safetensors").write_text("mine")
    refused("exists; pass --overwrite", "--prefix", "s")
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


def test_an_export_replaces_a_sharded_model_whole_and_only_if_asked(cluster):
    write_shards(cluster.files, whole(0))
    (cluster.files / "vision.safetensors").touch()
    before = sorted(os.listdir(cluster.files))
    saved_job(cluster, "dp=1", "n0:0")
    with pytest.raises(CtlError, match=r"index\.json exists.*sharded model; pass --overwrite"):
        cluster.ctl("export", "job", cluster.files)
    assert sorted(os.listdir(cluster.files)) == before

    (note,) = cluster.ctl("export", "job", cluster.files, "--overwrite")["notes"]
    assert note.endswith("model.safetensors.index.json and 3 more")
    assert sorted(os.listdir(cluster.files)) == ["model.safetensors", "vision.safetensors"]
    assert_same(load_file(cluster.files / "model.safetensors"), whole(1))


def test_an_export_that_loses_a_node_leaves_the_old_file():
    with Cluster(nodes=2) as cluster:
        cluster.create_job("job", "pp=2", "n0:0,n1:0", SPEC, "--copies", 1)
        with Ranks(cluster) as ranks:
            ranks.save(1)
            cluster.ctl("export", "job", cluster.data)
            ranks.save(2)
        cluster.stop("n1", signal.SIGKILL)
        with pytest.raises(CtlError, match="at step 2 is on no live node"):
            cluster.ctl("export", "job", cluster.data, "--overwrite")
        assert os.listdir(cluster.data) == ["model.safetensors"]
        assert_same(load_file(cluster.data / "model.safetensors"), whole(1))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(cluster, terminal):
    save_file(whole(0), cluster.files / "a.safetensors")
    cluster.create_job("job", "pp=2", "n0:0,n1:0", SPEC)
    reader, writer = pty.openpty() if terminal else os.pipe()
    command = [PTCCTL, "--endpoint", cluster.endpoint(), "import", "job", "a.safetensors"]
    cluster.daemons["n1"].send_signal(signal.SIGSTOP)
    try:
        process = subprocess.Popen(
            command, cwd=cluster.files, stdout=subprocess.PIPE, stderr=writer
        )
        os.close(writer)
        shown = b""
        while b" left" not in shown:
            shown += (more := os.read(reader, 4096))
            assert more, shown
    finally:
        cluster.daemons["n1"].send_signal(signal.SIGCONT)
    process.communicate(timeout=60)
    os.close(reader)
    assert b"50% of 1.7 MiB, " in shown and b"iB/s, " in shown
    assert (b"\x1b[KImporting [#" in shown) if terminal else shown.startswith(b"Importing: ")
