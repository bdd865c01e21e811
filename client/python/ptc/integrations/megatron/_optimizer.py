"""A Megatron optimizer, as an entry of a session's state."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from ptc._errors import Error
from ptc.integrations.megatron import _internals, _pieces
from ptc.integrations.megatron._model import Model
from ptc.integrations.megatron._pieces import Piece, Request
from ptc.torch import _values
from ptc.torch._entries import Entry, RankZero
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part

_MASTER = "fp32_param"
# What a parameter group has from the mesh or its place in it, and not from training.
_LOCAL_SETTINGS = ("params", "param_names", "is_expert_parallel")


class Optimizer(Entry):
    """Moments and master weights are cut like their parameters, whatever the optimizer's buffers.

    They are named `KEY.state.KIND.PARAMETER`. Each parameter also has its group's settings and its
    step count, as `KEY.settings.PARAMETER`, so that any stage finds its own.
    """

    def __init__(self, optimizer: Any, model: Model) -> None:
        self._outer = optimizer
        self._model = model
        self._links = _internals.unchained(optimizer)

    def torch_optimizers(self) -> list[torch.optim.Optimizer]:
        inner = map(_internals.torch_optimizer, self._links)
        return [optimizer for optimizer in inner if optimizer is not None]

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        pieces: list[tuple[str, Piece]] = []
        for optimizer, groups in self._held():
            for group, members in zip(optimizer.param_groups, groups, strict=True):
                settings = {k: v for k, v in group.items() if k not in _LOCAL_SETTINGS}
                for held in members:
                    tensors, scalars = held.split(optimizer.state.get(held.main, {}))
                    for kind, tensor in tensors.items():
                        cut = held.cut(tensor)[0]
                        pieces += ((f"{key}.state.{kind}.{piece.name}", piece) for piece in cut)
                    value = _values.encode(held.entry.key, (settings, scalars))
                    for name in held.names:
                        part.setdefault(f"{key}.settings.{name}", value)
        _pieces.add_to(part, pieces)
        for name, scaler in self._scalers(key).items():
            RankZero(scaler).add_to(part, name, ranks)

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        kinds: dict[str, list[str]] = collections.defaultdict(list)
        for name in snapshot.saved:
            if name.startswith(prefix := f"{key}.state."):
                kind, _, parameter = name.removeprefix(prefix).partition(".")
                kinds[parameter] += [kind] * (kind != _MASTER)
        request = Request(snapshot, ranks.job)
        rest: list[Later] = []

        def fill(held: _Held, kind: str, tensor: torch.Tensor) -> torch.Tensor:
            pieces, merge = held.cut(tensor)
            for piece in pieces:
                request.add(f"{key}.state.{kind}.{piece.name}", piece)
            rest.append(merge)
            return tensor

        def ask(held: _Held, present: dict[str, Any]) -> tuple[dict[str, Any], Later]:
            names = [f"{key}.settings.{name}" for name in held.names]
            snapshot.wanted.update(names)
            if held.is_master:
                fill(held, _MASTER, held.main)
            tensors = {
                kind: fill(
                    held, kind, present[kind] if kind in present else torch.empty_like(held.main)
                )
                for kind in kinds[held.names[0]]
            }
            return tensors, snapshot.value(names[0])

        for optimizer, groups in self._held():
            asked = [[ask(h, optimizer.state.get(h.main, {})) for h in own] for own in groups]
            rest.append(lambda o=optimizer, asked=asked: _load(o, asked))  # type: ignore[misc]
        for name, scaler in self._scalers(key).items():
            # Experts have an optimizer of their own only on some meshes.
            name = name if name in snapshot.saved else f"{key}.grad_scaler.0"
            rest.append(RankZero(scaler).request(snapshot, name, ranks))

        def finish() -> None:
            request.load()
            for step in rest:
                step()

        return finish

    def request_weights(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        """The first step would overwrite the loaded weights with the master weights."""
        reload: Later = getattr(self._outer, "reload_model_params", lambda: None)
        return reload

    def _scalers(self, key: str) -> dict[str, Any]:
        scalers = enumerate(getattr(link, "grad_scaler", None) for link in self._links)
        return {f"{key}.grad_scaler.{number}": scaler for number, scaler in scalers if scaler}

    def _held(self) -> Iterator[tuple[torch.optim.Optimizer, list[list["_Held"]]]]:
        """Each PyTorch optimizer, and what each of its groups has."""
        entries = self._model.tensor_entries()
        for link in self._links:
            if (optimizer := _internals.torch_optimizer(link)) is not None:
                slots = _internals.slots(link)
                groups = (group["params"] for group in optimizer.param_groups)
                yield optimizer, [[_Held(main, slots, entries) for main in own] for own in groups]


class _Held:
    """One of the tensors that an optimizer updates, and its parameter's entry."""

    def __init__(
        self, main: torch.Tensor, slots: dict[int, _internals.Slot], entries: dict[int, Any]
    ) -> None:
        parameter, self._span = slots.get(id(main), _internals.Slot(main))
        if id(parameter) not in entries:
            raise Error(
                f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in "
                "the model's sharded_state_dict. Pass all chunks of the model, without FSDP, and "
                "build a sharded_state_dict of your own from state_dict(keep_vars=True)"
            )
        self.main = main
        self.entry = entries[id(parameter)]
        self.is_master = main.dtype != parameter.dtype
        # Of the global tensors that it has pieces of.
        self.names = sorted({piece.name for piece in self.cut(main)[0]})

    def cut(self, tensor: torch.Tensor) -> tuple[list[Piece], Later]:
        if self._span is None:
            return _pieces.cut(self.entry, tensor)
        return _pieces.cut_span(self.entry, tensor, self._span), lambda: None

    def split(self, state: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """What has the parameter's shape, and all else."""
        tensors, scalars = {_MASTER: self.main} if self.is_master else {}, {}
        for kind, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and kind != "step" and value.shape == self.main.shape:
                tensors[kind] = value
            elif is_tensor and value.numel() > 1:
                raise Error(
                    f"cannot cut the optimizer's {kind!r} of {self.entry.key!r} for another mesh: "
                    "it does not have the parameter's shape. Use an optimizer such as Adam or SGD"
                )
            else:
                scalars[kind] = value
        return tensors, scalars


def _load(
    optimizer: torch.optim.Optimizer, groups: list[list[tuple[dict[str, Any], Later]]]
) -> None:
    """Goes through `load_state_dict`, which knows the devices that step counts belong on."""
    state_dict = optimizer.state_dict()
    state_dict["state"] = {}
    for group, members in zip(state_dict["param_groups"], groups, strict=True):
        for number, (tensors, value) in zip(group["params"], members, strict=True):
            settings, scalars = value()
            for name, setting in settings.items():
                if isinstance(setting, torch.Tensor) and isinstance(group.get(name), torch.Tensor):
                    setting = setting.to(group[name].device)
                group[name] = setting
            if tensors or scalars:
                state_dict["state"][number] = tensors | scalars
    optimizer.load_state_dict(state_dict)
