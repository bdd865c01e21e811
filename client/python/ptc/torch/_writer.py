"""The storage writer for `dcp.save` and `dcp.async_save`."""

import collections
import dataclasses
import io
import os
import sys
import traceback
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ptc._arrays import Shard
from ptc._errors import Error
from ptc._job import DEFAULT_TIMEOUT_SECONDS, Job
from ptc.torch import _boxes, _tensors, _values


class Writer(StorageWriter, AsyncStager):
    """Saves a state dict as this rank's part of the snapshot of `step`, in one `Job.save`.

    Each rank saves all that it holds, so that its next load is local. A value that is the same
    on several ranks must be equal on them; wrap one that is not in `ptc.PerRank`. The `Metadata`
    that `dcp.save` returns is empty.

    Under `dcp.async_save` it is also the stager: the state goes straight into the arena, and the
    future only tells whether every rank has done so.
    """

    _synchronize_after_execute = False

    def __init__(self, job: Job, step: int, *, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self._job = job
        self._step = step
        self._timeout = timeout
        self._plan = SavePlan([])
        self._staged = False
        self._failure: Exception | None = None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if not _is_default(_planner_of_async_save()):
            return BlockingAsyncStager().stage(state_dict)
        self._staged, self._failure = True, None
        try:
            planner = DefaultSavePlanner()
            planner.set_up_planner(state_dict)
            self._save(planner.create_local_plan().items, planner)
        except Exception as error:  # Raised later, where DCP tells the other ranks of it.
            self._failure = error
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """DCP's checkpoint process needs no attachment for a state that is saved already."""
        return {**vars(self), "_job": None} if self._staged else vars(self)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise Error("a snapshot is named by its job and step; do not pass checkpoint_id")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Every rank has the same role."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # The items stay here. DCP's coordinator would keep one copy of each replica, and spend
        # longer on gathering them than the save takes.
        self._plan = plan
        return dataclasses.replace(plan, items=[], planner_data={})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        items = self._plan.items
        if isinstance(planner, DefaultSavePlanner):
            if not self._plan.usable:  # A caching planner found its plan unchanged.
                items = create_default_local_save_plan(planner.state_dict, False).items
            # It has now cached our empty plan as the outcome, and would hand it to other writers.
            planner._cached_save_plan.pop(planner._cached_plans_key, None)
        staged, self._staged = self._staged, False
        if not staged:
            self._save(items, planner)
        elif self._failure is not None:
            raise self._failure
        elif not _is_default(planner):
            raise Error(f"step {self._step} was saved without the planner; pass an async_stager")
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The daemons commit the snapshot by themselves, once every rank's part is sealed."""

    def _save(self, items: list[WriteItem], planner: SavePlanner) -> None:
        with torch.no_grad():
            state = _resolve(items, planner)
        self._job.save(self._step, state, timeout=self._timeout)


def _planner_of_async_save() -> SavePlanner | None:
    """DCP does not show a stager the planner, though it may rename or change what is saved."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "async_save" and "async_stager" in frame.f_locals:
            return frame.f_locals.get("planner")
    return None


def _is_default(planner: SavePlanner | None) -> bool:
    return planner is None or (type(planner) is DefaultSavePlanner and planner.flatten_state_dict)


def _resolve(items: list[WriteItem], planner: SavePlanner) -> dict[str, object]:
    values: dict[str, object] = {}
    shards: dict[str, list[Shard]] = collections.defaultdict(list)
    true_boxes = _boxes.true_boxes(planner)
    for item in items:
        name = item.index.fqn
        if (layout := item.tensor_data) is None:
            values |= _values.entries(name, _resolve_value(item, planner))
            continue
        tensor = planner.resolve_data(item)
        assert isinstance(tensor, torch.Tensor)
        pieces = [(tensor, layout.chunk.offsets)]
        if name in true_boxes:
            pieces = [(box.view_of(tensor), box.offsets) for box in true_boxes[name]]
        shards[name] += (_tensors.as_shard(name, each, layout.size, at) for each, at in pieces)
    return shards | values


def _resolve_value(item: WriteItem, planner: SavePlanner) -> object:
    """Avoids a round trip through `torch.save`, unless the planner has a say in it."""
    if (
        isinstance(planner, DefaultSavePlanner)
        and type(planner).resolve_data is DefaultSavePlanner.resolve_data
        and type(planner).transform_object is DefaultSavePlanner.transform_object
    ):
        return planner.lookup_object(item.index)
    stream = planner.resolve_data(item)
    assert isinstance(stream, io.BytesIO)
    stream.seek(0)
    return torch.load(stream, weights_only=False)
