"""Loads tensors of which each rank has several boxes, checks them, and saves the next step's."""

import itertools
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.placement_types import _StridedShard

import ptc
import ptc.torch

SHAPE = (13, 7)

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (size,))
grid = init_device_mesh("cpu", (2, size // 2) if size % 2 == 0 else (size, 1))


def cut(whole, offsets, sizes):
    return whole[tuple(slice(at, at + count) for at, count in zip(offsets, sizes, strict=True))]


def scattered(whole, seed, owners):
    """Strips of rows, each cut into columns in its own way, and dealt to the owners at random."""
    draw, boxes = random.Random(seed), []
    for top, bottom in itertools.pairwise([0, *sorted(draw.sample(range(1, 13), 3)), 13]):
        for left, right in itertools.pairwise([0, *sorted(draw.sample(range(1, 7), 2)), 7]):
            owner = f"rank:{draw.choice(owners)}/cpu"
            boxes.append(ShardMetadata([top, left], [bottom - top, right - left], owner))
    tensor = sharded_tensor.empty(EnumerableShardingSpec(boxes), SHAPE, dtype=whole.dtype)
    for shard in tensor.local_shards():
        shard.tensor.copy_(cut(whole, shard.metadata.shard_offsets, shard.metadata.shard_sizes))
    return tensor


def wrapped(whole):
    rows = range(rank, SHAPE[0], size)
    local = LocalShardsWrapper([whole[[row]] for row in rows], [(row, 0) for row in rows])
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def state_of(step):
    whole = torch.arange(91.0).view(SHAPE) + 100 * step if step else torch.zeros(SHAPE)
    sections = [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]
    return {
        "scattered": scattered(whole, size, range(size)),
        "nested": {"on_one_rank": scattered(whole.bfloat16(), size + 10, [size - 1])},
        "wrapped": wrapped(whole),
        "strided": distribute_tensor(whole, mesh, sections[:1], src_data_rank=None),
        "strided_twice": distribute_tensor(whole, grid, sections, src_data_rank=None),
        "strided_and_cut": distribute_tensor(
            whole, grid, [sections[0], Shard(0)], src_data_rank=None
        ),
    }


def locals_of(value):
    if isinstance(value, dict):
        return {name: locals_of(each) for name, each in value.items()}
    if isinstance(value, sharded_tensor.ShardedTensor):
        return [shard.tensor for shard in value.local_shards()]
    local = value.to_local()
    return local.local_shards() if isinstance(local, LocalShardsWrapper) else local


with ptc.attach() as job:
    reader = ptc.torch.Reader(job)
    if reader.step is not None:
        dcp.load(state := state_of(0), storage_reader=reader)
        expected = state_of(reader.step)
        torch.testing.assert_close(locals_of(state), locals_of(expected), rtol=0, atol=0)
    step = (reader.step or 0) + 1
    dcp.save(state_of(step), storage_writer=ptc.torch.Writer(job, step))
    job.wait(step)
dist.destroy_process_group()
