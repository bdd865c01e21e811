"""A DeepSpeed engine as one value of a job's state."""

from typing import Any

import numpy as np
from deepspeed import DeepSpeedEngine

from ptc._arrays import Opaque
from ptc._errors import Error
from ptc.integrations.deepspeed import _internals, _limits
from ptc.integrations.deepspeed._module import Module
from ptc.integrations.deepspeed._optimizer import Optimizer
from ptc.torch import _values
from ptc.torch._entries import Entry, RankZero
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part

_VERSION = 1


class EngineState(Entry):
    """The module, optimizer, scheduler, loss scaler and counters of an engine, at any ZeRO stage.

    Pass it to `ptc.torch.Training.restore` as `{"model": EngineState(engine)}`. The weights are
    then saved as `model.NAME`, with their real shapes; where the engine has master weights, those.
    All else is under `model_engine`, so that an export with the prefix `model.` has weights alone.

    End a step only after an `engine.step()` at an accumulation boundary: gradients are not saved.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        _internals.check_hooks()
        if not isinstance(engine, DeepSpeedEngine):
            raise Error(f"EngineState takes what initialize returns first, not {type(engine)}")
        _limits.check_setup(engine.config, engine.module, engine.mpu or engine.mesh_device)
        if engine.basic_optimizer is None:
            raise Error("the engine has no optimizer; pass one to initialize, or in the config")
        if engine.zero_optimization():
            _limits.check_elementwise(engine.basic_optimizer)
        self._engine = engine

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        module, optimizer = self._views(key, ranks)
        module.add_to(part, key, f"{key}_engine.buffers")
        scheduler = self._engine.lr_scheduler
        record = {
            "version": _VERSION,
            "optimizer": optimizer.add_to(part),
            "progress": _internals.progress(self._engine),
            "schedule": None if scheduler is None else _internals.schedule(scheduler),
        }
        RankZero(record).add_to(part, f"{key}_engine.record", ranks)

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        record = _read_record(snapshot, f"{key}_engine.record", ranks)
        scheduler = self._engine.lr_scheduler
        if scheduler is not None and record["schedule"] is None:
            raise Error("the engine has a scheduler, but had none when the snapshot was saved")
        module, optimizer = self._views(key, ranks)
        load_module = module.request(snapshot, key, f"{key}_engine.buffers")
        load_optimizer = optimizer.request(snapshot, record["optimizer"])

        def finish() -> None:
            load_module()
            if scheduler is not None:
                _internals.set_schedule(scheduler, record["schedule"])
            load_optimizer()
            _internals.set_progress(self._engine, record["progress"])
            _internals.publish_masters(self._engine)

        return finish

    def request_weights(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        load_module = self._views(key, ranks)[0].request_weights(snapshot, key)

        def finish() -> None:
            load_module()
            _internals.publish_masters(self._engine)

        return finish

    def _views(self, key: str, ranks: Ranks) -> tuple[Module, Optimizer]:
        masters = list(_internals.masters(self._engine))
        module = Module(self._engine.module, masters, ranks)
        inner = _internals.inner_optimizer(self._engine)
        return module, Optimizer(inner, masters, module.names, f"{key}_engine.state")


def _read_record(snapshot: Snapshot, name: str, ranks: Ranks) -> dict[str, Any]:
    """Loads it ahead of the rest, since it says which tensors there are to ask for."""
    if name not in snapshot.saved:
        raise Error(
            f"the snapshot of step {snapshot.step} is not of a DeepSpeed engine, as it has no "
            f"{name!r}. Export its weights, and import them into a new job"
        )
    snapshot.wanted.add(name)
    value = Opaque(np.empty(tuple(snapshot.saved[name].shape), np.uint8))
    ranks.job.load(into={name: value}, step=snapshot.step)
    record: dict[str, Any] = _values.decode(value)
    if record["version"] > _VERSION:
        raise Error(f"{name!r} has version {record['version']}, which needs a newer ptc")
    return record
