"""Finds the box that a rank holds of a DTensor.

Where both cut one dimension, FSDP2 cuts each TP shard on its own. DCP works the boxes out in
another order, which gives other rows when the cuts are uneven: of 7 rows under tp=2,dp=3, it
assigns the last to the wrong rank.
"""

import itertools
import operator

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Shard, _StridedShard

from ptc._errors import Error


def true_boxes(planner: SavePlanner | LoadPlanner) -> dict[str, ChunkStorageMetadata]:
    """This rank's box of each tensor of the planner's that DCP may misplace, by name."""
    if not isinstance(planner, DefaultSavePlanner | DefaultLoadPlanner):
        return {}
    return {
        name: _box(name, tensor, coordinate)
        for name, tensor in planner.state_dict.items()
        if isinstance(tensor, DTensor)
        and any(isinstance(placement, _StridedShard) for placement in tensor.placements)
        and (coordinate := tensor.device_mesh.get_coordinate()) is not None
    }


def local_box(name: str, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Size] | None:
    """What this rank holds of any tensor, and its offset. None if it is outside the mesh."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), torch.Size([0] * tensor.ndim)
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise Error(f"{name!r} is {tensor.placements}; redistribute it to finish the reduction")
    return tensor._local_tensor.detach(), _box(name, tensor, coordinate).offsets


def _box(name: str, tensor: DTensor, coordinate: tuple[int, ...]) -> ChunkStorageMetadata:
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    for dim in range(tensor.ndim):
        for axis in _cutting_order(name, tensor, dim):
            chunk = -(-sizes[dim] // tensor.device_mesh.size(axis))
            start = min(coordinate[axis] * chunk, sizes[dim])
            offsets[dim] += start
            sizes[dim] = min(chunk, sizes[dim] - start)
    if (local := list(tensor._local_tensor.shape)) != sizes:
        raise Error(f"{name!r} has a local shape of {local}, but its placements give {sizes}")
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _cutting_order(name: str, tensor: DTensor, dim: int) -> list[int]:
    """The mesh axes that cut `dim`. A split factor counts the pieces that later axes make first."""
    order: list[int] = []
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if isinstance(placement, Shard | _StridedShard) and placement.dim == dim:
            factor = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
            axis_sizes = map(tensor.device_mesh.size, order)
            pieces = list(itertools.accumulate(axis_sizes, operator.mul, initial=1))
            if factor not in pieces:
                raise Error(
                    f"{tensor.placements} gives this rank several boxes of {name!r}; state them "
                    "with ptc.Shard in job.save and job.load"
                )
            order.insert(pieces.index(factor), axis)
    return order
