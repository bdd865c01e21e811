"""The checkpoint manager: the job's snapshot first, and else the script's own checkpoints."""

import dataclasses
import logging
from typing import Any

import torch
from torchtitan.components.checkpointer import DATALOADER, EMA, LR_SCHEDULER, MODEL, OPTIMIZER
from torchtitan.config import Configurable

from ptc._errors import Error
from ptc.integrations import _worker
from ptc.integrations.torchtitan import _internals
from ptc.integrations.torchtitan._batch import GlobalBatch
from ptc.integrations.torchtitan._loader import DataLoader
from ptc.torch import _trees, _values
from ptc.torch._entries import Entry
from ptc.torch._part import Part
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot

logger = logging.getLogger(__name__)


def configure(config: Any) -> Any:
    """A copy of a manager's config, which may be None, whose manager also restores snapshots."""
    return _internals.extend(_NoFiles.Config() if config is None else config, CheckpointManager)


class CheckpointManager(_internals.CheckpointHooks):
    """Mixed into the script's manager, which goes on writing its files as before."""

    def __init__(self, config: Any, **parts: Any) -> None:
        self._parts = parts
        self._engine = parts["extra_states"]["train_state"]
        self._loader: DataLoader = parts["extra_states"][DATALOADER]
        super().__init__(config, **parts)  # type: ignore[call-arg]

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        session = _worker.session(self._engine.device)
        if found := session.restore(self._state()):
            logger.info("Loaded step %d from job %r.", session.step, session.job.name)
            if not session.resumes and (ema := self._parts["ema"]) is not None:
                ema.load_state_dict({})  # Starts the averages from the imported weights.
        else:
            found = super().load(step)  # type: ignore[misc]
        if not session.resumes:
            session.begin_at(self._engine.num_completed_steps)
        return bool(found)

    def before_loading_data(self, data_size: int) -> None:
        """Goes on with the streams of the run that wrote the checkpoint."""
        if data_size == self._loader.batch.streams:
            return
        batch = GlobalBatch.of(self._engine.config, data_size)
        if batch.streams != data_size:
            raise Error(
                f"the checkpoint has the data positions of {data_size} ranks, which do not divide "
                f"the {batch.size} micro-batches of training.num_tokens_per_train_step. Use the "
                "value of the run that wrote it, or add 'dataloader' to "
                "checkpointer.exclude_from_loading"
            )
        logger.info("Going on with the data of the checkpoint's %d data ranks.", data_size)
        self._loader.open(batch)

    def _state(self) -> dict[str, Any]:
        parts = self._parts
        # A manager may have added states of its own.
        state = {**parts["extra_states"], **getattr(self, "states", {})}
        state[MODEL] = parts["model_parts"]
        state[OPTIMIZER] = _FlatState(parts["optimizers"])
        state[LR_SCHEDULER] = parts["lr_schedulers"]
        state[DATALOADER] = _Streams(self._loader, self._engine.parallelism_context)
        if parts["ema"] is not None:
            state[EMA] = _FlatState(parts["ema"])
        return state


class _NoFiles(Configurable):
    """Stands in for the manager of a script that has none."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        load_step: int = -1

    def __init__(self, config: Config, **_: object) -> None:
        pass

    def load(self, step: int = -1) -> bool:
        return False

    def save(self, curr_step: int, last_step: bool = False) -> bool:
        return False

    def maybe_wait_for_staging(self) -> None:
        pass

    def close(self) -> None:
        pass


class _FlatState(Entry):
    """A container of optimizers. Its keys name parameters, so any pipeline stage finds its own."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        for name, value in self._container.state_dict().items():
            part.add(f"{key}.{name}", value)

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        values = {
            name: _trees.request(snapshot, f"{key}.{name}", value)
            for name, value in self._container.state_dict().items()
        }
        return lambda: self._container.load_state_dict({n: get() for n, get in values.items()})


class _Streams(Entry):
    """Each stream's position. One of its readers saves it, as equal states may pickle unequally."""

    def __init__(self, loader: DataLoader, context: Any) -> None:
        self._loader = loader
        meshes = (context.get_optional_mesh(axis) for axis in ("pp", "cp", "tp"))
        self._first_of_peers = all(mesh is None or mesh.get_local_rank() == 0 for mesh in meshes)

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        for stream, loader in self._loader.streams.items():
            if not (state := loader.state_dict()):
                raise Error(
                    f"the state_dict of {type(loader).__name__} is empty, so its data would start "
                    "again after a rescale. Return its position there, and go on from it in "
                    "load_state_dict"
                )
            if (
                self._first_of_peers
                and self._loader.batch.of_stream(stream)[0] in self._loader.share
            ):
                part.put(f"{key}.{stream}", _values.encode_exactly(f"{key}.{stream}", state))

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        states = {stream: snapshot.value(f"{key}.{stream}") for stream in self._loader.streams}

        def load() -> None:
            for stream, loader in self._loader.streams.items():
                loader.load_state_dict(states[stream]())

        return load
