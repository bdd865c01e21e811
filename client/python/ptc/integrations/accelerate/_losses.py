"""Tells from a loss's graph that cutting its batch would change it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# What scripts do with a loss once it is one number.
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "_DDPSink")
_DEEPEST = 8
_SUM = 2  # As PyTorch's loss functions number their `reduction`.


def mixes_samples(models: Iterable[nn.Module]) -> bool:
    """Whether a sample's output depends on the rest of its batch."""
    layers = (layer for model in models for layer in model.modules())
    norms = (layer for layer in layers if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return any(norm.training and not isinstance(norm, nn.SyncBatchNorm) for norm in norms)


def is_no_mean(loss: torch.Tensor, samples: int) -> bool:
    """True for a sum, and for a mean in which some of the batch's samples count more than others.

    False proves nothing: a compiled loss, or one that compares samples, is not recognized.
    """
    return samples > 0 and _is_no_mean(loss.grad_fn, samples, None, 0)


def _is_no_mean(node: Any, samples: int, divisor: float | None, depth: int) -> bool:
    name = type(node).__name__.partition("Backward")[0]
    if name in _ARITHMETIC and depth < _DEEPEST:
        other = getattr(node, "_saved_other", None) if name == "Div" else None
        if other is not None and torch.as_tensor(other).numel() == 1:
            divisor = float(other.detach() if isinstance(other, torch.Tensor) else other)
        inputs = (earlier for earlier, _ in node.next_functions)
        return any(_is_no_mean(earlier, samples, divisor, depth + 1) for earlier in inputs)

    target = getattr(node, "_saved_target", None)
    shape = getattr(node, "_saved_self_sym_sizes", () if target is None else target.shape)
    terms = torch.Size(shape).numel()
    if name in ("Sum", "Nansum") or getattr(node, "_saved_reduction", None) == _SUM:
        return divisor not in (samples, terms)
    if name.startswith("NllLoss") and target is not None:
        if terms % samples or node._saved_weight is not None:
            return True
        # The attribute is unsigned, so -100 is a huge number there.
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
        return len((target != ignored).reshape(samples, -1).sum(1).unique()) > 1
    return name == "Mean" and terms > samples and terms % samples != 0
