"""One rank of an elastic training loop."""

import contextlib
import warnings
from collections.abc import MutableMapping
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc._job import DEFAULT_TIMEOUT_SECONDS, attach
from ptc.torch import _exit, _random, _ranks, _state, _unloaded
from ptc.torch._policy import Policy
from ptc.torch._snapshot import Snapshot

_VERSION = 1
_RECORD = _state.OWN_PREFIX + "training"
_GENERATORS = _state.OWN_PREFIX + "random"


class Training:
    """Joins the job that `ptcctl run` names, and keeps the loop's state through rescales.

    Use it in a `with` block, whose end saves the last step. Every rank makes the same calls.

    A worker that is started ahead of a rescale waits here, with its GPU untouched. With `early` it
    waits in `restore` instead, so that it can build its model while the old workers train on.

    A snapshot is taken after every `save_steps` steps, and when the last is `save_seconds` old.

    Attributes:
        job: The attachment.
        device: This rank's GPU, which is made current, or else the CPU.
        mesh: This generation's DeviceMesh, with every axis of `job.mesh`.
    """

    def __init__(
        self,
        *,
        early: bool = False,
        device: str | torch.device | None = None,
        save_steps: int | None = None,
        save_seconds: float | None = 60.0,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._policy = Policy(save_steps, save_seconds)
        self._early = early
        self._timeout = timeout
        self._state: MutableMapping[str, Any] | None = None
        self._step = 0
        self._saved_step: int | None = None
        self._mid_step = False
        self.device = _ranks.choose_device(device)
        with contextlib.ExitStack() as cleanup:
            self._owns_group = not dist.is_initialized()
            _ranks.prepare(self.device)
            if self._owns_group:
                cleanup.callback(dist.destroy_process_group)
            # Our own, so that our messages never come between the user's.
            self._group = dist.new_group(backend="gloo")
            self.job = cleanup.enter_context(attach(early=early, timeout=timeout))
            self.mesh = _ranks.device_mesh(self.job, self.device)
            if early:
                _ranks.connect(self.mesh, self.device)
            cleanup.pop_all()

    @property
    def step(self) -> int:
        """The number of global batches consumed."""
        self._restored_state()
        return self._step

    def restore(self, state: MutableMapping[str, Any]) -> bool:
        """Loads the job's snapshot into `state`, if there is one, and returns whether there was.

        Values are modules, optimizers, anything with `state_dict` and `load_state_dict`, tensors,
        and plain values, which are replaced in the dict. Later snapshots save what it holds then.
        The global random generators are restored too. If the snapshot has only weights, they are
        loaded, and all else stays as it is.
        """
        if self._state is not None:
            raise Error("restore is called once, with all of the state")
        view = _state.State(state)
        spares = self._allocate_ahead(view) if self._early else {}
        described = self.job._describe(None, self._timeout)
        if described.HasField("step"):
            self._load(Snapshot(described), view, spares)
        self._state = state
        self._policy.saved()
        for value in state.values():
            for optimizer in _state.members(value, torch.optim.Optimizer):
                optimizer.register_step_post_hook(self._note_update)
        return described.HasField("step")

    def end_step(self, *, save: bool = False) -> None:
        """Counts a global batch, once all of its updates are made, and saves if that is due.

        If a rescale is pending, it saves and raises SystemExit(0), at the same step on all ranks.
        """
        self._restored_state()
        self._step += 1
        self._mid_step = False
        due = self._policy.due(self._step)
        stop = self.job.should_stop(self._step, timeout=self._timeout)
        # Rescales are planned from a snapshot, so the job should have a whole one soon.
        if save or due or stop or self._saved_step is None:
            self._save()
        if stop and self.job.leave(timeout=self._timeout):
            _exit.skip_teardown()
            raise SystemExit(0)
        self._policy.look_at_clock(self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        with self.job:
            # After an exception the state may be half updated, and the other ranks gone.
            if kind is None:
                self._finish()

    def _finish(self) -> None:
        self._policy.settle()
        if self._step > (self._saved_step or 0):
            if self._mid_step:
                message = f"step {self._step} is not saved: an optimizer stepped after its end_step"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            else:
                self._save()
        if self._saved_step is not None:
            self.job.wait(self._saved_step, self._timeout)
        dist.destroy_process_group(None if self._owns_group else self._group)

    def _restored_state(self) -> MutableMapping[str, Any]:
        if self._state is None:
            raise Error("call Training.restore first, since the step comes from the snapshot")
        return self._state

    def _note_update(self, *_: object) -> None:
        self._mid_step = True

    def _save(self) -> None:
        part = _state.State(self._restored_state()).part()
        part.add(_RECORD, {"version": _VERSION, "mesh": list(self.job.mesh.items())})
        part.add(_GENERATORS, PerRank(_random.states(self.device)))
        self.job.save(self._step, part, timeout=self._timeout)
        self._saved_step = self._step
        self._policy.saved()

    def _allocate_ahead(self, view: _state.State) -> dict[str, torch.Tensor]:
        """The snapshot of the rescale is yet to come, but the latest shows what it will hold."""
        with attach(self.job.name, read_only=True, timeout=self._timeout) as reader:
            return view.allocate(Snapshot(reader._describe(None, self._timeout)))

    def _load(
        self, snapshot: Snapshot, view: _state.State, spares: dict[str, torch.Tensor]
    ) -> None:
        if snapshot.only_tensors:
            rest = view.request_weights(snapshot)
        else:
            rest = view.request(snapshot, spares)
            self._saved_step = snapshot.step
        own = {
            name: snapshot.value(name) for name in (_RECORD, _GENERATORS) if name in snapshot.saved
        }
        snapshot.load(self.job, self._timeout)
        record = own[_RECORD]() if _RECORD in own else None
        if record and record["version"] > _VERSION:
            raise Error(f"the snapshot has version {record['version']}, which needs a newer ptc")
        for finish in rest:
            finish()
        self._step = snapshot.step

        generators = own[_GENERATORS]() if _GENERATORS in own else {}
        if record and record["mesh"] == list(self.job.mesh.items()):
            _random.resume(self.device, generators)
        elif not snapshot.only_tensors:
            _random.carry_over(self.device, generators, snapshot.step, self._group)
        self._report_unloaded(snapshot)

    def _report_unloaded(self, snapshot: Snapshot) -> None:
        names = _unloaded.names(snapshot.saved)
        wanted = torch.tensor(
            [n in snapshot.wanted for n in names], dtype=torch.uint8, device="cpu"
        )
        dist.reduce(wanted, 0, dist.ReduceOp.MAX, self._group)
        if self.job.rank == 0:
            unloaded = (name for name, used in zip(names, wanted.tolist(), strict=True) if not used)
            _unloaded.report(snapshot.step, unloaded, "The next snapshot will not have it")
