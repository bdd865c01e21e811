"""Finds out from a loss's autograd graph whether a micro-batch can be split, and how to weigh it.

Neither a model's class nor its signature says that: many take `num_items_in_batch` and ignore it,
and a subclass may compute any loss. What is not recognized here is never split.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

_MEAN, _SUM = 1, 2  # The values of a loss's `reduction`.
_UNCHANGED = {
    "AliasBackward0",
    "CloneBackward0",
    "NegBackward0",
    "SqueezeBackward0",
    "ToCopyBackward0",
    "ViewBackward0",
    "_DDPSinkBackward",
    "PreBackwardFunctionForModuleBackward",
    "PostBackwardFunctionModuleBackward",
}
_LIKELIHOODS = {"NllLossBackward0", "NllLoss2DBackward0"}
_ELEMENTWISE = {
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
    "HuberLossBackward0",
    "MseLossBackward0",
    "SmoothL1LossBackward0",
}

# These join all samples if they work along the first dimension, or have none.
_REDUCTIONS = {
    *("Amax", "Amin", "Cumsum", "LinalgVectorNorm", "LogSoftmax", "Logcumsumexp", "Logsumexp"),
    *("Max", "Mean", "Median", "Min", "Softmax", "Sort", "Std", "Sum", "Topk", "Var"),
}


class Unit(NamedTuple):
    """What a loss is a mean over.

    - "step": the items of the whole step, `num_items_in_batch`. Its parts need no weight.
    - "rows": the micro-batch's samples.
    - "labels": the values of `batch[key][..., shift:]` that are not `ignored`.
    """

    kind: str
    key: str = ""
    shift: int = 0
    ignored: int = -100

    def labels(self, batch: Mapping[str, Any]) -> torch.Tensor:
        labels: torch.Tensor = batch[self.key][..., self.shift :]
        return labels[labels != self.ignored]


STEP, ROWS = Unit("step"), Unit("rows")


class Witness(NamedTuple):
    """What went into a pass.

    Attributes:
        constants: Numbers by which the Trainer itself scales a loss.
        copies_items: The loss is known to divide by a copy of `items`, and not by that very tensor.
    """

    model: nn.Module
    batch: Mapping[str, Any]
    rows: int
    items: torch.Tensor | None
    constants: set[int]
    copies_items: bool


def units(loss: torch.Tensor, witness: Witness) -> set[Unit]:
    """The units that fit the loss of this pass. Call it before the backward pass."""
    if loss.grad_fn is None or not isinstance(witness.batch, Mapping):
        return set()
    try:
        if _mixes_samples((loss.grad_fn, loss.output_nr), witness):
            return set()
        return _units((loss.grad_fn, loss.output_nr), witness)
    except (AttributeError, LookupError):  # PyTorch's nodes are not as expected.
        return set()


def _units(edge: tuple[Any, int], witness: Witness) -> set[Unit]:
    """Of one output of a node."""
    node, output = edge
    name = node.name()
    inputs = [one for one in node.next_functions if one[0] is not None]
    if name in _UNCHANGED and output == 0:
        return _units(node.next_functions[0], witness)
    if name in ("AddBackward0", "SubBackward0") and len(inputs) == 2:
        return set.intersection(*(_units(one, witness) for one in inputs))
    if name in ("MulBackward0", "DivBackward0") and inputs == [node.next_functions[0]]:
        factor = _saved(node, "other")
        if factor.numel() != 1:
            return set()
        if name == "DivBackward0" and _is_sum(inputs[0][0]):
            return _counted_by(factor, witness)
        varies = factor.item() not in witness.constants and _counted_by(factor, witness)
        return set() if varies else _units(inputs[0], witness)
    if name in _LIKELIHOODS and node._saved_reduction == _MEAN and node._saved_weight is None:
        return _targets(node, witness)
    if name == "MeanBackward0" or (name in _ELEMENTWISE and node._saved_reduction == _MEAN):
        shape, rows = _shape(*inputs[0]), witness.rows
        if not shape:
            inner = _units(inputs[0], witness) if name == "MeanBackward0" else set()
            return inner or ({ROWS} if rows == 1 else set())
        # A square comes from broadcasting every sample against every other.
        return {ROWS} if shape[0] == rows and (rows == 1 or shape != [rows, rows]) else set()
    return set()


def _is_sum(node: Any) -> bool:
    if node.name() in _LIKELIHOODS | _ELEMENTWISE:
        return bool(node._saved_reduction == _SUM)
    return bool(node.name() == "SumBackward0")


def _counted_by(divisor: torch.Tensor, witness: Witness) -> set[Unit]:
    value, items = divisor.item(), witness.items
    same_as_items = items is not None and value == items.item()
    if same_as_items and items is not None and divisor.data_ptr() == items.data_ptr():
        return {STEP}
    found = {
        unit for unit in _label_units(witness, -100) if len(unit.labels(witness.batch)) == value
    }
    found |= {ROWS} if value == witness.rows else set()
    if same_as_items:
        return {STEP} if witness.copies_items or not found else set()
    return set() if value in witness.constants else found


def _targets(node: Any, witness: Witness) -> set[Unit]:
    """The targets must come from the batch. Those of a contrastive loss are positions in it."""
    ignored = _signed(node._saved_ignore_index)
    target = _saved(node, "target")
    target = target[target != ignored].cpu()
    return {
        unit
        for unit in _label_units(witness, ignored)
        if torch.equal(unit.labels(witness.batch).long().cpu(), target)
    }


def _label_units(witness: Witness, ignored: int) -> Iterator[Unit]:
    for key, value in witness.batch.items():
        whole_numbers = isinstance(value, torch.Tensor) and not value.is_floating_point()
        if whole_numbers and value.dim() and not key.endswith("mask"):
            yield from (Unit("labels", key, shift, ignored) for shift in range(min(value.dim(), 2)))


def choose(found: set[Unit], shifts: bool) -> Unit | None:
    """Units that fit equally mostly count the same. The usual one is the safest."""
    return max(
        sorted(found),
        key=lambda unit: ("label" in unit.key, unit == ROWS, bool(unit.shift) == shifts),
        default=None,
    )


def _mixes_samples(root: tuple[Any, int], witness: Witness) -> bool:
    """Batch normalization, a statistic of the batch, or a matrix that compares all samples."""
    norms = (m for m in witness.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if any(norm.training for norm in norms):
        return True
    # With each edge, whether it lies before the reductions that make the loss a single number.
    seen, waiting = set(), [(root, False)]
    while waiting:
        (node, output), within = waiting.pop()
        within = within or bool(_shape(node, output))
        if (node, output, within) in seen:
            continue
        seen.add((node, output, within))
        if within and _reduces_samples(node, witness.rows):
            return True
        inputs = [other for other, _ in node.next_functions]
        pairwise = node.name() in ("CdistBackward0", "EuclideanDistBackward0") or (
            node.name() == "MmBackward0" and not any(map(_is_weight, inputs))
        )
        if pairwise and _shape(node, 0)[-2:] == [witness.rows, witness.rows]:
            return True
        # All of a model's outputs pass through DDP's node, also a loss that the script ignores.
        edges = node.next_functions
        edges = [edges[output]] if node.name() == "_DDPSinkBackward" else edges
        waiting += [(edge, within) for edge in edges if edge[0] is not None]
    return False


def _reduces_samples(node: Any, rows: int) -> bool:
    if rows == 1 or node.name().partition("Backward")[0] not in _REDUCTIONS:
        return False
    shape = _shape(*node.next_functions[0])
    if shape[:1] != [rows]:
        return False
    dims = getattr(node, "_saved_dim", None)
    dims = [dims] if isinstance(dims, int) else dims or [0]
    return any(_signed(dim) % len(shape) == 0 for dim in dims)


def _signed(number: int) -> int:
    """A node gives a negative number as an unsigned one."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _is_weight(node: Any) -> bool:
    while node is not None and node.name() in ("TBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]
    return node is None or not node.next_functions


def _shape(node: Any, output: int) -> list[int]:
    return list(node._input_metadata[output].shape)


def _saved(node: Any, name: str) -> torch.Tensor:
    # A hook, as for offloading, may hand its tensor out only once.
    if getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
        raise LookupError(name)
    saved: torch.Tensor = getattr(node, f"_saved_{name}")
    return saved
