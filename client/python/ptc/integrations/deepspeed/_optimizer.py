"""The inner optimizer's state, by parameter, so that any ZeRO stage and rank count finds its own.

An entry with a value for each element, such as Adam's `exp_avg`, is the tensor `PREFIX.NAME.ENTRY`.
The others, such as `step`, are in the record. A fresh optimizer's state is made from the record.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ptc._errors import Error
from ptc.integrations.deepspeed._internals import Master
from ptc.torch import _tensors, _values
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part

_MEMBERS = ("params", "param_names")
# DeepSpeed swaps these for each other when offload is turned on, and their state is the same.
_SAME_STATE = {"DeepSpeedCPUAdam": "FusedAdam", "DeepSpeedCPULion": "FusedLion"}


class Optimizer:
    """A view of the optimizer as it is now. `names` has the names of the module's parameters."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        masters: Sequence[Master],
        names: Mapping[int, list[str]],
        prefix: str,
    ) -> None:
        self._optimizer = optimizer
        self._masters = masters
        self._prefix = prefix
        self._names = {key: found[0] for key, found in names.items()}
        for master in masters:
            for parameter, span in master.spans:
                if id(parameter) not in names:
                    raise Error(
                        f"the optimizer has a parameter of shape {list(span.shape)} that is not "
                        "in the engine's module; make it an attribute of the module"
                    )

    def add_to(self, part: Part) -> dict[str, Any]:
        """Returns the record, which is the same on all ranks."""
        parameters = {}
        for master in self._masters:
            tensors, values = _split(master)
            described = {
                "group": master.group,
                "tensors": sorted(tensors),
                "values": values,
                "on_device": [e for e, v in values.items() if torch.is_tensor(v) and not v.is_cpu],
            }
            for parameter, span in master.spans:
                name = self._names[id(parameter)]
                parameters[name] = described
                for entry, tensor in tensors.items():
                    span.add_to(part, f"{self._prefix}.{name}.{entry}", tensor)
        return {"kind": self._kind, "groups": settings(self._optimizer), "parameters": parameters}

    def request(self, snapshot: Snapshot, record: dict[str, Any]) -> Later:
        saved = (record["kind"], len(record["groups"]))
        if saved != (now := (self._kind, len(self._optimizer.param_groups))):
            raise Error(
                "the snapshot is of {} with {} parameter groups, but this is {} with {}. "
                "Keep the optimizer, or export the weights and start a new job".format(*saved, *now)
            )
        rest = [self._request(snapshot, master, record["parameters"]) for master in self._masters]

        def finish() -> None:
            for step in rest:
                step()
            set_settings(self._optimizer, record["groups"])

        return finish

    @property
    def _kind(self) -> str:
        name = type(self._optimizer).__name__
        return _SAME_STATE.get(name, name)

    def _request(self, snapshot: Snapshot, master: Master, saved: dict[str, Any]) -> Later:
        names = [self._names[id(parameter)] for parameter, _ in master.spans]
        if names[0] not in saved and not master.tensor.requires_grad:
            return lambda: None  # Frozen, so the ZeRO stage that saved left it out.
        described = _common(names, master.group, saved)
        present = master.optimizer.state.get(master.tensor, {})
        state = {}
        for entry in described["tensors"]:
            first = snapshot.saved[f"{self._prefix}.{names[0]}.{entry}"]
            state[entry] = _tensor_like(master, _tensors.DTYPES[first.dtype], present.get(entry))
            for name, (_, span) in zip(names, master.spans, strict=True):
                span.request(snapshot, f"{self._prefix}.{name}.{entry}", state[entry])
        for entry, value in copy.deepcopy(described["values"]).items():
            moved = entry in described["on_device"]
            state[entry] = value.to(master.tensor.device) if moved else value

        def finish() -> None:
            if state or present:
                master.optimizer.state[master.tensor] = state

        return finish


def settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in group.items() if name not in _MEMBERS}
        for group in optimizer.param_groups
    ]


def set_settings(optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
    """In place, since a scheduler's optimizer may share the groups with the one that steps."""
    for group, values in zip(optimizer.param_groups, saved, strict=True):
        for name, value in values.items():
            on_device = torch.is_tensor(value) and torch.is_tensor(group.get(name))
            group[name] = value.to(group[name].device) if on_device else value


def _split(master: Master) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The entries that have a value for each element, and the others."""
    tensors, values = {}, {}
    for entry, value in master.optimizer.state.get(master.tensor, {}).items():
        if type(value) is torch.Tensor and value.shape == master.tensor.shape and entry != "step":
            tensors[entry] = value
        elif master.flat and not _is_scalar(value):
            raise Error(
                f"{type(master.optimizer).__name__}'s state {entry!r} is neither a number nor a "
                "value for each element, so it cannot be cut for another number of ranks. Use an "
                "elementwise optimizer such as AdamW, or ZeRO stage 0"
            )
        else:
            values[entry] = value
    return tensors, values


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, int | float | str)


def _common(names: Sequence[str], group: int, saved: dict[str, Any]) -> dict[str, Any]:
    """What was saved for parameters that now share one master tensor, and so one state."""
    for name in names:
        if name not in saved or saved[name]["group"] != group:
            raise Error(
                f"{name!r} is trained in parameter group {group}, but was not in the snapshot. "
                "Keep the groups and what is frozen, or export the weights and start a new job"
            )
    first: dict[str, Any] = saved[names[0]]
    if len(names) > 1:
        encoded = [_values.encode(name, saved[name]).array.tobytes() for name in names]
        for name, data in zip(names, encoded, strict=True):
            if data != encoded[0]:
                raise Error(
                    f"ZeRO joins {names[0]!r} and {name!r}, but their saved optimizer states are "
                    f"{first} and {saved[name]}. Go on with ZeRO stage 0"
                )
    return first


def _tensor_like(master: Master, dtype: torch.dtype, present: object) -> torch.Tensor:
    tensor = master.tensor
    if type(present) is torch.Tensor and (present.shape, present.dtype) == (tensor.shape, dtype):
        return present
    return torch.zeros_like(tensor, dtype=dtype)  # No load fills ZeRO's padding.
