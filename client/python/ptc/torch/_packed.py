"""Saves and restores packed subclasses of Tensor, such as torchao's 8-bit moments.

Their inner tensors say nothing of global coordinates, so each rank's shard is kept as a *piece*.
If all shards have one shape, `NAME/INNER` stacks an inner tensor of all pieces, and `NAME/recipe`
says how to put them together. Another mesh slices the pieces, or else encodes their elements anew.

Uneven shards may be packed on some ranks and plain on others. So there `NAME` has the elements, and
each rank keeps its piece as the per-rank value `NAME/piece`, for a restart on the same mesh.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import _boxes, _internals, _outlines, _subclasses, _tensors, _values

if TYPE_CHECKING:
    from ptc.torch._snapshot import Snapshot

RECIPE = "/recipe"
_PIECE = "/piece"

# Each is an offset in the whole tensor, and the shard that begins there.
Pieces = list[tuple[Sequence[int], torch.Tensor]]


def entries(name: str, tensor: torch.Tensor) -> dict[str, object]:
    """What `Job.save` takes for this rank's shard."""
    if (offset := _offset(name, tensor)) is None:
        return {}
    local = _internals.local_tensor(tensor)
    recipe = _subclasses.recipe(name, local)
    if (grid := _grid(tensor)) is None:
        elements = _subclasses.decoded(local, tensor.dtype)
        piece = _values.encode_exactly(name, (offset, local))
        return {
            name: _tensors.as_shard(name, elements, tensor.shape, offset),
            _outlines.own(name + _PIECE): PerRank(piece),
        }
    number = _number(
        [at // max(size, 1) for at, size in zip(offset, local.shape, strict=True)], grid
    )
    parts = _subclasses.parts(local)
    described = {
        "recipe": recipe,
        "grid": grid,
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "parts": [(key, part.dtype) for key, part in parts.items()],
    }
    saved: dict[str, object] = {name + RECIPE: _values.encode(name, described)}
    for key, part in parts.items():
        row = part.unsqueeze(0)
        shape, start = (math.prod(grid), *row.shape[1:]), (number, *[0] * (row.ndim - 1))
        saved[name + key] = _tensors.as_stored_shard(name, row, shape, start)
    return saved


def owner(name: str, saved: Container[str]) -> str:
    """The tensor that an entry of a snapshot belongs to."""
    whole = name
    while "/" in whole:
        if (whole := whole.rpartition("/")[0]) + RECIPE in saved:
            return whole
    return name


def request(snapshot: "Snapshot", name: str, target: torch.Tensor) -> Callable[[], Pieces] | None:
    """The pieces that overlap this rank's part of `target`. None if `name` has its elements."""
    if name + RECIPE not in snapshot.saved:
        if snapshot.source(name + _PIECE) not in snapshot.saved:
            return None
        own = snapshot.value(name + _PIECE)
        return lambda: [own()]
    described = snapshot.recipe(name)
    snapshot.wanted.update(name + key for key, _ in described["parts"])
    if (offset := _offset(name, target)) is None or not _internals.local_tensor(target).numel():
        return list
    grid, local = described["grid"], _internals.local_tensor(target)
    sizes = [size // count for size, count in zip(described["shape"], grid, strict=True)]
    spans = zip(offset, local.shape, sizes, strict=True)
    cells = list(itertools.product(*(range(at // n, -(-(at + own) // n)) for at, own, n in spans)))
    first, end = _number(cells[0], grid), _number(cells[-1], grid) + 1
    stacks = [snapshot.rows(name + key, dtype, first, end) for key, dtype in described["parts"]]

    def piece(cell: Sequence[int]) -> tuple[Sequence[int], torch.Tensor]:
        parts = (stack[_number(cell, grid) - first].to(local.device) for stack in stacks)
        start = [index * size for index, size in zip(cell, sizes, strict=True)]
        return start, _subclasses.rebuild(described["recipe"], parts)

    return lambda: [piece(cell) for cell in cells]


def exact_piece(name: str, target: torch.Tensor, pieces: Pieces) -> torch.Tensor | None:
    """The piece that is just this rank's part of `target`, if there is one."""
    if len(pieces) != 1 or list(pieces[0][0]) != _offset(name, target):
        return None
    return pieces[0][1] if pieces[0][1].shape == _internals.local_tensor(target).shape else None


@torch.no_grad()
def fill(name: str, target: torch.Tensor, pieces: Pieces) -> None:
    local, offset = _internals.local_tensor(target), _offset(name, target)
    exact = exact_piece(name, target, pieces)
    if offset is None or not pieces or (exact is not None and _subclasses.copy_parts(local, exact)):
        return
    if all(type(piece) is type(local) for _, piece in pieces):
        try:
            return _copy_overlaps(local, offset, pieces)
        except (ValueError, RuntimeError, AssertionError):
            pass  # The subclass cannot be sliced there, such as inside a block with one scale.
    elements = torch.empty(local.shape, dtype=target.dtype, device="cpu")
    plain = [(start, _subclasses.decoded(piece, target.dtype)) for start, piece in pieces]
    _copy_overlaps(elements, offset, plain)
    encode_into(name, local, elements)


@torch.no_grad()
def encode_into(name: str, local: torch.Tensor, elements: torch.Tensor) -> None:
    try:
        local.copy_(elements.to(local.device))
    except (ValueError, RuntimeError, AssertionError) as error:
        raise Error(
            f"{name!r} is a {type(local).__name__} that takes only shards like its own ({error}). "
            "Go back to the mesh and the settings that saved it"
        ) from error


def _copy_overlaps(local: torch.Tensor, offset: Sequence[int], pieces: Pieces) -> None:
    for start, piece in pieces:
        into: Any = local
        for dim, (here, there) in enumerate(zip(offset, start, strict=True)):
            begin = max(here, there)
            size = min(here + local.shape[dim], there + piece.shape[dim]) - begin
            if size < into.shape[dim]:
                into = into.narrow(dim, begin - here, size)
            if size < piece.shape[dim]:
                piece = piece.narrow(dim, begin - there, size)
        into.copy_(piece)


def _offset(name: str, tensor: torch.Tensor) -> list[int] | None:
    if not isinstance(tensor, DTensor):
        return [0] * tensor.ndim
    box = _boxes.local_box(name, tensor)
    return None if box is None else list(box[1])


def _grid(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The number of shards along each dimension. None if they are uneven."""
    grid = [1] * tensor.ndim
    if isinstance(tensor, DTensor):
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
            if (dim := getattr(placement, "dim", None)) is not None:
                grid[dim] *= size
    return None if any(map(int.__mod__, tensor.shape, grid)) else tuple(grid)


def _number(cell: Sequence[int], grid: Sequence[int]) -> int:
    return sum(index * math.prod(grid[dim + 1 :]) for dim, index in enumerate(cell))
