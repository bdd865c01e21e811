"""Takes the hard layouts through real daemons, and compares them with numpy's own cuts."""

import contextlib
import json
import math

import numpy as np
import pytest

import ptc
from tests.cluster.harness import Cluster

LAYERS = 2
SECTIONS = [8, 4, 4]
VOCABULARY_MULTIPLE = 4
BUCKET_SIZE = 150
SHAPES = {"embed": (13, 6)}
for layer in range(LAYERS):
    SHAPES |= {f"layers.{layer}.qkv": (16, 6), f"layers.{layer}.out": (6, 8)}
STATES = ("weight", "zero1", "zero3", "megatron")
_random = np.random.default_rng(1)
TENSORS = {
    f"{state}.{name}": _random.random(shape, np.float32)
    for state in STATES
    for name, shape in SHAPES.items()
}
SPEC = {
    "layers": {"pattern": r"layers\.(\d+)\.", "count": LAYERS},
    "tied": [{"name": "head", "to": "embed"}],
    "rules": [
        {
            "match": "embed",
            "stages": ["first", "last"],
            "split": [{"axis": "tp", "dim": 0, "pad": VOCABULARY_MULTIPLE}],
        },
        {
            "match": "qkv",
            "split": [{"axis": "tp", "dim": 0, "sections": SECTIONS, "unit": 2, "replicate": True}],
        },
        {"match": "out", "transpose": True, "split": [{"axis": "tp", "dim": 1}]},
    ],
    "flat": [
        {"name": "zero1", "match": r"^zero1\.", "style": "zero1"},
        {"name": "zero3", "match": r"^zero3\.", "style": "zero3"},
        {
            "name": "megatron",
            "match": r"^megatron\.",
            "style": "megatron",
            "bucket_size": BUCKET_SIZE,
            "shared_embedding": "embed",
        },
    ],
    "meshes": {"4": "tp=4"},
    "tensors": [{"name": n, "dtype": "F32", "shape": t.shape} for n, t in TENSORS.items()],
}


def padded(array, multiple):
    return np.concatenate([array, np.zeros((-len(array) % multiple, *array.shape[1:]), np.float32)])


def local_arrays(state, stage, stages, index, tp):
    """One state's arrays on a TP rank of a stage, in the spec's order."""
    embed = padded(TENSORS[f"{state}.embed"], VOCABULARY_MULTIPLE * tp)
    arrays = {"embed": np.split(embed, tp)[index]}
    for layer in np.array_split(range(LAYERS), stages)[stage]:
        prefix = f"layers.{layer}"
        pieces = []
        for section in np.split(TENSORS[f"{state}.{prefix}.qkv"], np.cumsum(SECTIONS)[:-1]):
            shares = min(tp, len(section) // 2)
            pieces.append(np.split(section, shares)[index * shares // tp])
        arrays[f"{prefix}.qkv"] = np.concatenate(pieces)
        arrays[f"{prefix}.out"] = np.split(TENSORS[f"{state}.{prefix}.out"], tp, axis=1)[index].T
    return arrays


def buckets(style, arrays, stage, stages, dp):
    flat = [array.ravel() for array in arrays.values()]
    if style == "zero1":
        return [padded(np.concatenate(flat), 2 * dp)]
    if style == "zero3":
        return [padded(array, dp) for array in flat]
    joined = [np.zeros(0, np.float32)]
    for array in reversed(flat[1:] if stages > 1 else flat):
        if stage == 0 and len(joined[-1]) >= BUCKET_SIZE:
            joined.append(np.zeros(0, np.float32))
        joined[-1] = np.concatenate([padded(joined[-1], 64), array])
    if stages > 1:  # The embedding is the first stage's first parameter, and the last's last.
        joined = [*joined, flat[0]] if stage == 0 else [flat[0], *joined]
    return [padded(bucket, math.lcm(dp, 128)) for bucket in joined]


def expected_state(rank, pp, dp, tp):
    stage, data_rank, index = np.unravel_index(rank, (pp, dp, tp))
    state = {f"weight.{n}": a for n, a in local_arrays("weight", stage, pp, index, tp).items()}
    for style in STATES[1:]:
        parts = buckets(style, local_arrays(style, stage, pp, index, tp), stage, pp, dp)
        state[style] = np.concatenate([np.split(bucket, dp)[data_rank] for bucket in parts])
    return state


def assert_equal(state, expected):
    assert state.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(state[name], array, err_msg=name, strict=True)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=3) as cluster:
        yield cluster


@contextlib.contextmanager
def workers(cluster, job):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                ptc.attach(job, rank=rank["rank"], endpoint=cluster.endpoint(rank["node"]))
            )
            for rank in cluster.ctl("job", "show", job)["ranks"]
        ]


def test_every_rank_gets_its_arrays_through_changes_of_all_axes(cluster):
    changes = [
        ((1, 2, 2), "n0:0-1,n1:0-1"),
        ((2, 3, 1), "n2:0-1,n1:0-1,n0:0-1"),
        ((1, 1, 4), "n1:0,n2:0-2"),
        ((2, 2, 2), "n0:0-3,n1:0-1,n2:0-1"),
        ((1, 1, 1), "n2:0"),
    ]
    for step, (sizes, devices) in enumerate(changes):
        mesh = "pp={},dp={},tp={}".format(*sizes)
        if step == 0:
            cluster.create_job("hard", mesh, devices, SPEC)
        else:
            mesh_flags = [] if sizes == (1, 1, 4) else ["--mesh", mesh]
            rescale = cluster.ctl("rescale", "hard", "--devices", devices, *mesh_flags)
            assert rescale["exact"]
            assert rescale["moved_bytes"] == rescale["network_bytes"] > 0
        with workers(cluster, "hard") as ranks:
            for rank, worker in enumerate(ranks):
                state = expected_state(rank, *sizes)
                if step > 0:
                    assert_equal(worker.load()[1], state)
                if rank >= len(ranks) / 2 and sizes[0] > 1:  # The last stage's name for it.
                    state["weight.head"] = state.pop("weight.embed")
                if step > 0:
                    filled = {name: np.ones(a.shape, a.dtype) for name, a in state.items()}
                    worker.load(into=filled)
                    assert_equal(filled, state)
                worker.save(step, state)
            ranks[0].wait(step)

    with ptc.attach("hard", read_only=True, endpoint=cluster.endpoint("n0")) as reader:
        assert_equal(reader.load()[1], TENSORS)
    cluster.ctl("job", "delete", "hard")


def test_a_job_runs_on_a_builtin_spec(cluster):
    spec = "builtin:gpt2,layers=1,hidden=4,heads=2,vocab=5,positions=2,dtype=F32"
    name = "transformer.h.0.attn.c_attn.weight"
    weight = np.arange(48, dtype=np.float32).reshape(4, 12)
    cluster.ctl("job", "create", "gpt2", "--mesh", "tp=1", "--devices", "n0:8", "--spec", spec)
    with workers(cluster, "gpt2") as [worker]:
        worker.save(1, {name: weight})
        worker.wait(1)
    cluster.ctl("rescale", "gpt2", "--mesh", "tp=2", "--devices", "n0:8,n1:8")
    with workers(cluster, "gpt2") as ranks:
        assert_equal(ranks[1].load()[1], {name: weight[:, [2, 3, 6, 7, 10, 11]]})
    cluster.ctl("job", "delete", "gpt2")


def test_a_rescale_turns_flat_buffers_into_fsdp_shards_and_back(cluster):
    fsdp = {"rules": [{"match": "", "split": [{"axis": "dp", "dim": 0}]}]}
    for name, spec in ("fsdp", fsdp), ("flat", SPEC):
        (cluster.dir / name).write_text(json.dumps(spec))
    cluster.create_job("change", "dp=2,tp=2", "n0:0-1,n1:0-1", SPEC)
    with workers(cluster, "change") as ranks:
        for rank, worker in enumerate(ranks):
            worker.save(1, expected_state(rank, 1, 2, 2))

    def rescale(spec, mesh, devices):
        flags = ["--spec", cluster.dir / spec, "--mesh", mesh, "--devices", devices]
        result = cluster.ctl("rescale", "change", *flags)
        assert result["moved_bytes"] == result["network_bytes"] > 0

    rescale("fsdp", "dp=2", "n1:0,n2:0")
    with workers(cluster, "change") as ranks:
        for rank, worker in enumerate(ranks):
            state = worker.load()[1]
            assert_equal(state, {n: np.array_split(t, 2)[rank] for n, t in TENSORS.items()})
            worker.save(2, state)
    rescale("flat", "pp=2,dp=3", "n0:0-2,n2:0-2")
    with workers(cluster, "change") as ranks:
        for rank, worker in enumerate(ranks):
            assert_equal(worker.load()[1], expected_state(rank, 2, 3, 1))
    cluster.ctl("job", "delete", "change")


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"rules": [{"match": "qvk", "split": [{"axis": "tp", "dim": 0}]}]}, "qvk"),
        ({"tied": [{"name": "head", "to": "qvk"}]}, "qvk"),
        (
            {"tensors": [{"name": n, "dtype": "F64", "shape": [4]} for n in ("0.qkv", "1.qkv")]},
            "1.qkv",
        ),
    ],
)
def test_the_first_snapshot_shows_up_a_typo_or_a_missing_layer(cluster, spec, named):
    cluster.create_job("typo", "dp=1", "n0:9", spec)
    with workers(cluster, "typo") as [worker]:
        worker.save(1, {"0.qkv": np.zeros(4)})
        worker.wait(1)
        with pytest.warns(RuntimeWarning, match=named):
            worker.save(2, {"0.qkv": np.zeros(4)})
    assert named in cluster.ctl("job", "show", "typo")["warnings"][0]
    cluster.ctl("job", "delete", "typo")
