"""Sees through the objects that wrap an optimizer, such as Accelerate's and Lightning's."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch

from ptc._errors import Error
from ptc.torch import _containers, _internals

# Their wrappers have no state of their own. A load into Lightning's would miss the optimizer.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Without the wrappers of frameworks."""
    ours = any(kind.__module__.partition(".")[0] in _FRAMEWORKS for kind in type(optimizer).__mro__)
    inner = getattr(optimizer, "optimizer", None) if ours else None
    return unwrapped(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def state_holder(name: str, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """What has this rank's state: for a ZeroRedundancyOptimizer, its local optimizer."""
    optimizer = unwrapped(optimizer)
    # Its module is slow to import, and a script that uses it has done so.
    module = sys.modules.get("torch.distributed.optim")
    if module is None or not isinstance(optimizer, module.ZeroRedundancyOptimizer):
        return optimizer
    if _internals.overlaps_with_ddp(optimizer):
        raise Error(
            f"{name!r} has overlap_with_ddp=True, and so no state until DDP has run. Turn that off"
        )
    local: torch.optim.Optimizer = optimizer.optim
    return local


def attributes(owner: object) -> dict[str, torch.optim.Optimizer]:
    """The optimizers that `owner` has as attributes, each once."""
    found = {
        id(value): (name, value)
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, torch.optim.Optimizer) and value is not owner
    }
    return dict(found.values())


def optimizers_in(wrapper: object, seen: set[int] | None = None) -> Iterator[torch.optim.Optimizer]:
    """`wrapper` if it is an optimizer, and then those that it wraps, the innermost last."""
    seen = set() if seen is None else seen
    seen.add(id(wrapper))
    if isinstance(wrapper, torch.optim.Optimizer):
        yield wrapper
    for value in attributes(wrapper).values():
        if id(value) not in seen:
            yield from optimizers_in(value, seen)


def after_each_step(optimizer: object, hook: Callable[..., None]) -> None:
    """Calls `hook`, once or more, whenever `optimizer` or one that it wraps has stepped."""
    for inner in optimizers_in(optimizer):
        if _internals.takes_step_hooks(inner):
            inner.register_step_post_hook(hook)


@contextlib.contextmanager
def keeping_containers(owner: object) -> Iterator[None]:
    """`load_state_dict` makes new groups and a new `state`, though a wrapper may share the old."""
    before = [
        (vars(one), vars(one).get("param_groups"), vars(one).get("state"))
        for one in optimizers_in(owner)
    ]
    yield
    for attributes, groups, state in before:
        if groups is not None and len(groups) == len(attributes["param_groups"]):
            for old, new in zip(groups, attributes["param_groups"], strict=True):
                _containers.refill(old, list(new.items()))
            attributes["param_groups"] = groups
        if isinstance(state, dict) and attributes["state"] is not state:
            _containers.refill(state, list(attributes["state"].items()))
            attributes["state"] = state
