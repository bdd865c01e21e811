"""Finds the boxes that a rank holds of a DTensor or a ShardedTensor.

Where both cut one dimension, FSDP2 cuts each TP shard on its own. DCP works the boxes out in
another order, which gives other rows when the cuts are uneven: of 7 rows under tp=2,dp=3, it
assigns the last to the wrong rank. It also takes a strided shard for one box where it is several.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import LoadPlanner, SavePlanner
from torch.distributed.tensor import DTensor

from ptc._errors import Error
from ptc.torch import _internals

# A tensor of this rank's, and the offset of its first element in the whole tensor.
Piece = tuple[torch.Tensor, torch.Size]


class Box(NamedTuple):
    """A box of a DTensor. `place` is its offset in the rank's local tensor."""

    offsets: torch.Size
    sizes: torch.Size
    place: torch.Size

    def view_of(self, local: torch.Tensor) -> torch.Tensor:
        for dim, (start, size) in enumerate(zip(self.place, self.sizes, strict=True)):
            if size != local.shape[dim]:
                local = local.narrow(dim, start, size)
        return local


def true_boxes(planner: SavePlanner | LoadPlanner) -> dict[str, list[Box]]:
    """This rank's boxes of each tensor of the planner's that DCP may misplace, by name."""
    if not isinstance(planner, DefaultSavePlanner | DefaultLoadPlanner):
        return {}
    return {
        name: _boxes(name, tensor, coordinate)
        for name, tensor in planner.state_dict.items()
        if isinstance(tensor, DTensor)
        and any(map(_internals.split_factor, tensor.placements))
        and not _internals.lists_boxes(_internals.local_tensor(tensor))
        and (coordinate := tensor.device_mesh.get_coordinate()) is not None
    }


def local_boxes(name: str, tensor: torch.Tensor) -> list[Piece]:
    """What this rank holds of any tensor, as views. Nothing if it is outside the mesh."""
    if _internals.lists_boxes(tensor):
        return _internals.listed_boxes(name, tensor)
    if not isinstance(tensor, DTensor):
        return [(tensor.detach(), torch.Size([0] * tensor.ndim))]
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return []
    if any(placement.is_partial() for placement in tensor.placements):
        raise Error(f"{name!r} is {tensor.placements}; redistribute it to finish the reduction")
    if _internals.lists_boxes(_internals.local_tensor(tensor)):
        return _internals.listed_boxes(name, _internals.local_tensor(tensor))
    local = _internals.local_tensor(tensor).detach()
    return [(box.view_of(local), box.offsets) for box in _boxes(name, tensor, coordinate)]


def local_box(name: str, tensor: torch.Tensor) -> Piece | None:
    """The same, where only one box will do."""
    pieces = local_boxes(name, tensor)
    if len(pieces) > 1:
        raise Error(
            f"this rank has several boxes of {name!r}; save it with dcp.save and a ptc.torch.Writer"
        )
    return pieces[0] if pieces else None


def _boxes(name: str, tensor: DTensor, coordinate: Sequence[int]) -> list[Box]:
    runs = [_runs(tensor, dim, coordinate) for dim in range(tensor.ndim)]
    sizes = [sum(map(len, each)) for each in runs]
    if (local := list(_internals.local_tensor(tensor).shape)) != sizes:
        raise Error(f"{name!r} has a local shape of {local}, but its placements give {sizes}")
    placed = [
        list(zip(each, itertools.accumulate(map(len, each), initial=0), strict=False))
        for each in runs
    ]
    return [
        Box(
            torch.Size(run.start for run, _ in box),
            torch.Size(len(run) for run, _ in box),
            torch.Size(place for _, place in box),
        )
        for box in itertools.product(*placed)
    ]


def _runs(tensor: DTensor, dim: int, coordinate: Sequence[int]) -> list[range]:
    """The indices along `dim` that the rank holds, in their local order. At least one range."""
    mesh = tensor.device_mesh
    factors = {
        axis: _internals.split_factor(placement) or 1
        for axis, placement in enumerate(tensor.placements)
        if _internals.sharded_dim(placement) == dim
    }
    runs = [range(tensor.shape[dim])]
    if (order := _cutting_order(factors, mesh.shape)) is not None:
        for axis in order:
            runs = _chunk(runs, mesh.size(axis), coordinate[axis])
        return runs
    # Each strided shard takes its chunk of each of `factor` sections, such as Q, K and V.
    for axis, factor in factors.items():
        sections = [_chunk(runs, factor, section) for section in range(factor)]
        runs = [run for each in sections for run in _chunk(each, mesh.size(axis), coordinate[axis])]
    return [run for run in runs if run] or runs[:1]


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One of `count` pieces of the joined runs, as `torch.chunk` cuts. Some runs become empty."""
    size = -(-sum(map(len, runs)) // count)
    begin, end = index * size, (index + 1) * size
    places = itertools.accumulate(map(len, runs), initial=0)
    return [
        run[max(begin - at, 0) : max(end - at, 0)] for run, at in zip(runs, places, strict=False)
    ]


def _cutting_order(factors: dict[int, int], mesh_shape: Sequence[int]) -> list[int] | None:
    """The order in which plain cuts give the same shard, or None if it is not one run.

    A split factor then counts the pieces that later axes make first.
    """
    order: list[int] = []
    for axis, factor in reversed(factors.items()):
        pieces = list(itertools.accumulate((mesh_shape[i] for i in order), operator.mul, initial=1))
        if factor not in pieces:
            return None
        order.insert(pieces.index(factor), axis)
    return order
