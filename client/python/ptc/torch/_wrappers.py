"""Sees through the objects that wrap an optimizer, such as Accelerate's and Lightning's."""

from collections.abc import Callable, Iterator

import torch

from ptc.torch import _internals


def optimizers_in(wrapper: object, seen: set[int] | None = None) -> Iterator[torch.optim.Optimizer]:
    """`wrapper` if it is an optimizer, and then those that it wraps, the innermost last."""
    seen = set() if seen is None else seen
    seen.add(id(wrapper))
    if isinstance(wrapper, torch.optim.Optimizer):
        yield wrapper
    for value in list(getattr(wrapper, "__dict__", {}).values()):
        if isinstance(value, torch.optim.Optimizer) and id(value) not in seen:
            yield from optimizers_in(value, seen)


def after_each_step(optimizer: object, hook: Callable[..., None]) -> None:
    """Calls `hook`, once or more, whenever `optimizer` or one that it wraps has stepped."""
    for inner in optimizers_in(optimizer):
        if _internals.takes_step_hooks(inner):
            inner.register_step_post_hook(hook)
