"""Compares layouts with those of real DTensors.

PyTorch's fake process group lets one process be each rank in turn; cutting needs no communication.
"""

import contextlib
import itertools
import json
import math
import random
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.cluster.harness import BUILD

AXES = ("dp", "cp", "tp")
MESHES = [(2, 2, 2), (3, 1, 2), (4, 1, 3), (1, 2, 3), (5, 1, 1)]


def numbered(shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


@contextlib.contextmanager
def as_rank(rank, sizes):
    dist.init_process_group("fake", rank=rank, world_size=math.prod(sizes), store=FakeStore())
    try:
        yield init_device_mesh("cpu", sizes, mesh_dim_names=AXES)
    finally:
        dist.destroy_process_group()


def placed(mesh, shape, dims):
    """A DTensor with one placement for each axis."""
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(numbered(shape), mesh, placements, src_data_rank=None)


def fsdp_over_tp(mesh, shape, tp_dim):
    """FSDP2 over TP, replicated along cp as in HSDP."""
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(placed(mesh["tp"], shape, [tp_dim]))
    fully_shard(module, mesh=mesh["dp"])
    return module.weight.detach()


def cases():
    """Each is a shape, a function from the mesh to a DTensor, and the splits that describe it."""
    rng = random.Random(1)
    for dims in itertools.product([None, 0, 1], repeat=len(AXES)):
        for _ in range(3):
            shape = [rng.randint(1, 11), rng.randint(1, 11), 2][: rng.randint(2, 3)]
            splits = [(axis, dim) for axis, dim in zip(AXES, dims, strict=True) if dim is not None]
            yield shape, lambda mesh, s=shape, d=dims: placed(mesh, s, d), splits
    for rows, tp_dim in itertools.product([1, 5, 7, 12, 13], [0, 1]):
        shape = [rows, 6]
        splits = [("tp", tp_dim), ("dp", 0)]
        yield shape, lambda mesh, s=shape, d=tp_dim: fsdp_over_tp(mesh, s, d), splits


CASES = list(cases())


@pytest.fixture(scope="module")
def shards():
    """By mesh, case and rank, the DTensor's local tensor."""
    found = {sizes: [[] for _ in CASES] for sizes in MESHES}
    for sizes in MESHES:
        for rank in range(math.prod(sizes)):
            with as_rank(rank, sizes) as mesh:
                for ranks, (_, make, _) in zip(found[sizes], CASES, strict=True):
                    ranks.append(make(mesh).to_local())
    return found


def mesh_text(sizes):
    return ",".join(f"{axis}={size}" for axis, size in zip(AXES, sizes, strict=True))


def count_unpredicted(requests, expected):
    """Asserts that every layout that is predicted is the expected one."""
    lines = subprocess.run(
        [BUILD / "tests" / "bin" / "print_shards"],
        input="".join(json.dumps(request) + "\n" for request in requests),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.splitlines()
    for request, line, tensors in zip(requests, lines, expected, strict=True):
        arrays = [[list(local.shape), local.flatten().tolist()] for local in tensors]
        if line == "null":
            # Only empty shards can hide which way they were cut.
            assert any(0 in shape for _, shape in request["seen"]["boxes"]), request
        else:
            assert json.loads(line) == arrays, request
    return lines.count("null")


@pytest.mark.parametrize("sizes", MESHES, ids=mesh_text)
def test_rules_give_the_shards_of_dtensors(shards, sizes):
    requests = []
    for shape, _, splits in CASES:
        rule = {"match": "", "split": [{"axis": axis, "dim": dim} for axis, dim in splits]}
        requests.append({"spec": {"rules": [rule]}, "shape": shape, "mesh": mesh_text(sizes)})
    assert count_unpredicted(requests, shards[sizes]) == 0


def box_of(local, shape):
    first = local.flatten()[0].long() if local.numel() else torch.tensor(0)
    return [[int(index) for index in torch.unravel_index(first, shape)], list(local.shape)]


@pytest.mark.parametrize("sizes", MESHES[1:], ids=mesh_text)
def test_cuts_learned_on_one_mesh_give_the_shards_on_another(shards, sizes):
    requests = []
    for (shape, _, _), tensors in zip(CASES, shards[MESHES[0]], strict=True):
        seen = {"mesh": mesh_text(MESHES[0]), "boxes": [box_of(local, shape) for local in tensors]}
        requests.append({"spec": {}, "shape": shape, "mesh": mesh_text(sizes), "seen": seen})
    assert count_unpredicted(requests, shards[sizes]) <= len(CASES) // 20
