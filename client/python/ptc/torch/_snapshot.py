"""Gathers what a rank wants of a snapshot, so that one load fetches it all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ptc._arrays import Opaque, PerRank, Shard
from ptc._errors import Error
from ptc._job import Job
from ptc._proto import worker_pb2 as pb
from ptc.torch import _boxes, _tensors, _values

# Gives a value, or puts it in its place, once the snapshot has been loaded.
Later = Callable[[], Any]
# Each is (global_offset, shape, local_offset), as in `ptc.Shard`.
Boxes = Sequence[tuple[Sequence[int], Sequence[int], Sequence[int]]]


class Snapshot:
    """Requests are checked as they are made, and nothing changes before `load`.

    Attributes:
        saved: The snapshot's tensors and values by name.
        wanted: The names that this rank has asked for.
    """

    def __init__(self, described: pb.Described) -> None:
        self.step = described.step
        self.saved = {tensor.name: tensor for tensor in described.tensors}
        self.wanted: set[str] = set()
        self._into: dict[str, object] = {}
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    @functools.cached_property
    def only_tensors(self) -> bool:
        return not any(tensor.opaque for tensor in self.saved.values())

    def tensor(self, name: str, target: torch.Tensor) -> None:
        """Fills this rank's part of `target`."""
        saved = self._find(name)
        if saved.opaque or list(saved.shape) != list(target.shape):
            found = "is no tensor" if saved.opaque else f"has shape {list(saved.shape)}"
            raise Error(f"{name!r} has shape {list(target.shape)}, but the saved one {found}")
        if target.is_meta:
            raise Error(f"{name!r} is on the meta device; call to_empty on its module first")
        if (box := _boxes.local_box(name, target)) is not None and box[0].numel():
            local, offset = box
            buffer = _tensors.buffer_for(local, _tensors.DTYPES[saved.dtype])
            self._into[name] = _tensors.as_shard(name, buffer, target.shape, offset)
            self._buffers.append((local, buffer))

    def boxes(
        self, name: str, target: torch.Tensor, global_shape: Sequence[int], boxes: Boxes
    ) -> None:
        """Fills `target` with boxes of a tensor. Its elements in no box become zero."""
        saved = self._find(name)
        if saved.opaque or list(saved.shape) != list(global_shape):
            found = "is no tensor" if saved.opaque else f"has shape {list(saved.shape)}"
            raise Error(f"{name!r} has shape {list(global_shape)}, but the saved one {found}")
        target = target.detach()
        buffer = _tensors.buffer_for(target, _tensors.DTYPES[saved.dtype])
        whole = _tensors.as_shard(name, buffer, global_shape, ())
        self._into[name] = Shard(whole.array, global_shape, boxes=boxes, dtype=whole.dtype)
        self._buffers.append((target, buffer))

    def value(self, name: str) -> Later:
        """A tensor comes whole, and on the CPU."""
        saved = self._find(name)
        if not saved.opaque:
            whole = torch.empty(
                tuple(saved.shape), dtype=_tensors.DTYPES[saved.dtype], device="cpu"
            )
            self.tensor(name, whole)
            return lambda: whole
        value = self.opaque(name)
        return lambda: _values.decode(value)

    def opaque(self, name: str) -> Opaque:
        """The bytes of a value."""
        saved = self._find(name)
        value = Opaque(np.empty(tuple(saved.shape), np.uint8))
        self._into[name] = PerRank(value) if saved.per_rank else value
        return value

    def load(self, job: Job, timeout: float) -> None:
        job.load(into=self._into, step=self.step, timeout=timeout)
        for target, buffer in self._buffers:
            _tensors.take_from_buffer(target, buffer)

    def _find(self, name: str) -> pb.Tensor:
        if name not in self.saved:
            inner = next((other for other in self.saved if other.startswith(f"{name}.")), None)
            hint = f"; it has {inner!r}, so give the state that structure" if inner else ""
            raise Error(f"the snapshot of step {self.step} has no {name!r}{hint}")
        self.wanted.add(name)
        return self.saved[name]
