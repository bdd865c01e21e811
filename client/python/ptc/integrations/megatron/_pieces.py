"""Turns the entries of a sharded state dict into views of tensors, each one box of a named whole.

Megatron files all layers under one key, with the layer's number as a prepended axis. Here the
number goes into the name, since one layer may have what another lacks, such as Adam's moments.
"""

import collections
import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from ptc._arrays import Dims, Shard
from ptc._errors import Error
from ptc._job import Job
from ptc.torch import _tensors
from ptc.torch._snapshot import Snapshot
from ptc.torch._trees import Part

# Where a key has room for the number of a layer or an expert.
_NUMBERED = re.compile(r"(?:^|\.)(?:layers|experts(?=\.(?!experts\.)))(?=\.\D)")


@dataclasses.dataclass(frozen=True)
class Piece:
    """One box of a global tensor.

    Attributes:
        data: The box's elements.
        offset: Of its first element in the global tensor.
        source: The entry that it comes from.
    """

    data: torch.Tensor
    offset: Dims
    source: ShardedTensor

    @property
    def global_shape(self) -> Dims:
        return tuple(self.source.global_shape[self.source.prepend_axis_num :])

    @property
    def numbers(self) -> Dims:
        """Its place along the prepended axes."""
        return tuple(self.source.global_offset[: self.source.prepend_axis_num])

    @property
    def name(self) -> str:
        numbers = collections.deque(self.numbers)
        name = _NUMBERED.sub(
            lambda found: f"{found[0]}.{numbers.popleft()}" if numbers else found[0],
            self.source.key,
        )
        return name + "".join(f"[{number}]" for number in numbers)


def cut(entry: Any, tensor: torch.Tensor) -> tuple[list[Piece], Callable[[], None]]:
    """Cuts a tensor as `entry` cuts its own data, which has the same shape.

    The call that it also returns puts loaded pieces back into the tensor, where they are no views.
    """
    tensor = tensor.detach()
    if isinstance(entry, ShardedTensor):
        return [_piece(entry, tensor)], lambda: None
    built = dataclasses.replace(entry, data=tensor).build()
    parts = list(nested_values({"": built}))
    if not all(isinstance(part, ShardedTensor) for part in parts):
        raise Error(f"cannot save {entry.key!r}: its factory must build only ShardedTensors")

    def merge() -> None:
        if not all(_shares_memory(part.data, tensor) for part in parts):
            tensor.copy_(entry.merge_fn(dict_list_map_outplace(lambda part: part.data, built)))

    return [_piece(part, part.data.detach()) for part in parts], merge


def cut_span(entry: Any, flat: torch.Tensor, span: range) -> list[Piece]:
    """The same for a tensor that has only the elements `span` of the flattened data, as views."""
    whole = entry.data.detach()
    places = [(piece, _place(piece.data, whole, entry)) for piece in cut(entry, whole)[0]]
    pieces, done = [], 0
    for origin, shape in boxes_of_span(tuple(whole.shape), span):
        box = flat.detach()[done : done + math.prod(shape)].view(shape)
        done += box.numel()
        for piece, place in places:
            view, offset = box, []
            for axis, (own, other) in enumerate(zip(origin, place, strict=True)):
                begin = max(own, other)
                end = min(own + shape[axis], other + piece.data.shape[axis])
                view = view[(slice(None),) * axis + (slice(begin - own, max(end, begin) - own),)]
                offset.append(piece.offset[axis] + begin - other)
            if view.numel():
                pieces.append(Piece(view, tuple(offset), piece.source))
    return pieces


def boxes_of_span(shape: Dims, span: range) -> Iterator[tuple[Dims, Dims]]:
    """The offset and shape of the boxes that make up a run of a row-major array, in order."""
    if not shape:
        yield from [((), ())] * len(span)
        return
    row_size, at = math.prod(shape[1:]), span.start
    while at < span.stop:
        row, column = divmod(at, row_size)
        if column == 0 and (rows := (span.stop - at) // row_size):
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            at += rows * row_size
        else:
            within = range(column, min(row_size, column + span.stop - at))
            for origin, size in boxes_of_span(shape[1:], within):
                yield (row, *origin), (1, *size)
            at += len(within)


def is_tensor_entry(entry: object) -> bool:
    return isinstance(entry, ShardedTensor | ShardedTensorFactory)


def add_to(part: Part, named: Iterable[tuple[str, Piece]]) -> None:
    """A rank may hold a box twice, as with a tied weight in two of its chunks."""
    shards: dict[str, dict[Dims, Shard]] = collections.defaultdict(dict)
    for name, piece in named:
        shard = _tensors.as_shard(name, piece.data, piece.global_shape, piece.offset)
        shards[name].setdefault(piece.offset, shard)
    for name, own in shards.items():
        part.put(name, list(own.values()))


class Request:
    """Pieces to fill from a snapshot. They are checked as they come, and filled by `load`."""

    def __init__(self, snapshot: Snapshot, job: Job) -> None:
        self._snapshot = snapshot
        self._job = job
        self._shards: dict[str, list[Shard]] = collections.defaultdict(list)
        self._buffers: dict[tuple[str, Dims, Dims], torch.Tensor] = {}
        self._targets: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._padded: list[torch.Tensor] = []

    def add(self, name: str, piece: Piece, *, stacked: bool = False) -> None:
        """With `stacked`, the saved tensor has the prepended axes, as in Megatron's own files."""
        if (saved := self._snapshot.saved.get(name)) is None:
            raise Error(
                f"the snapshot of step {self._snapshot.step} has no {name!r}; the model and the "
                "optimizer must be those that were saved, but for their parallel sizes"
            )
        self._snapshot.wanted.add(name)
        target, offset, shape = piece.data, piece.offset, piece.global_shape
        if stacked:
            target = target[(None,) * len(piece.numbers)]
            offset, shape = piece.numbers + offset, tuple(piece.source.global_shape)
        if tuple(saved.shape) != shape:
            flexible = piece.source.allow_shape_mismatch and len(saved.shape) == len(shape)
            if saved.opaque or not flexible:
                raise Error(f"{name!r} has shape {list(shape)}, but the saved one {saved.shape}")
            if name == piece.name:
                _warn_of_padding(name, saved.shape, shape)
            self._padded.append(target)
            ends = zip(saved.shape, offset, strict=True)
            target = target[tuple(slice(max(size - begin, 0)) for size, begin in ends)]
        if not target.numel():
            return
        box = name, offset, tuple(target.shape)
        if box not in self._buffers:
            self._buffers[box] = _tensors.buffer_for(target, _tensors.DTYPES[saved.dtype])
            self._shards[name].append(
                _tensors.as_shard(name, self._buffers[box], tuple(saved.shape), offset)
            )
        self._targets.append((target, self._buffers[box]))

    def load(self) -> None:
        for tensor in self._padded:
            tensor.zero_()
        self._job.load(into=self._shards, step=self._snapshot.step)
        for target, buffer in self._targets:
            _tensors.take_from_buffer(target, buffer)


def _warn_of_padding(name: str, saved: Sequence[int], shape: Dims) -> None:
    message = (
        f"{name!r} was saved with shape {list(saved)} and now has {list(shape)}. As in Megatron's "
        "own checkpoints, rows are dropped or begin as zeros. Padding takes part in the softmax, "
        "so the loss changes; to avoid that, pad the vocabulary to one size for every tp"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _piece(source: ShardedTensor, data: torch.Tensor) -> Piece:
    if getattr(source, "flattened_range", None) is not None or type(data) is not torch.Tensor:
        raise Error(
            f"cannot save {source.key!r}, which is flattened or a {type(data).__name__}; keep the "
            "weights as plain tensors, without FSDP, fp8_param or fp4_param"
        )
    return Piece(data, tuple(source.global_offset[source.prepend_axis_num :]), source)


def _shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _place(view: torch.Tensor, whole: torch.Tensor, entry: Any) -> Dims:
    """Where a box of `whole` begins."""
    if not (_shares_memory(view, whole) and whole.is_contiguous()) or (
        view.stride() != whole.stride()
    ):
        raise Error(
            f"cannot save the distributed optimizer's part of {entry.key!r}, since its factory "
            "rearranges the weight; turn use_distributed_optimizer off"
        )
    rest, place = int(view.storage_offset() - whole.storage_offset()), []
    for axis in range(whole.ndim):
        index, rest = divmod(rest, math.prod(whole.shape[axis + 1 :]) or 1)
        place.append(index)
    return tuple(place)
