"""Runs this rank's passes of a step, so that together the ranks compute the unchanged run's.

The Trainer's loop goes on as in the unchanged run, with one turn for each accumulated batch. In
place of a batch it gets a `Turn`, which holds however many passes this rank makes in that time.
Each pass sees the unchanged run's number of ranks, and so computes the loss that that run would.
"""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device

from ptc._errors import Error
from ptc._order import share_of
from ptc.integrations.transformers import _internals, _losses
from ptc.integrations.transformers._dealing import Piece, Step, deal, take_rows
from ptc.integrations.transformers._layout import Layout
from ptc.integrations.transformers._losses import Unit
from ptc.torch._ranks import Ranks


@dataclasses.dataclass
class Pass:
    """One forward and backward pass.

    Attributes:
        batch: What the model gets.
        counted: What counts as trained on; None for a filler.
        rank: The rank that has these samples in the unchanged run.
        share: Its part of its micro-batch's loss, or None while the loss's unit is unknown.
        items: Its `num_items_in_batch`.
    """

    batch: Any
    counted: Any
    rows: int
    rank: int
    share: float | None
    items: torch.Tensor | None = None


@dataclasses.dataclass
class Turn:
    """`last` says that it ends its step. The last turn always has a pass."""

    passes: list[Pass]
    last: bool


class Passes:
    """Makes and runs the passes. All ranks call the methods together.

    Attributes:
        examined: Whether the job's first pass has shown what the loss is a mean over.
        unit: What that is. With None, micro-batches stay whole.
        losses: For each rank of the unchanged run, what this rank has added to its running loss.
    """

    def __init__(self, trainer: Any, ranks: Ranks, layout: Layout, whole: bool) -> None:
        self.examined = False
        self.unit: Unit | None = None
        self.losses = torch.zeros(layout.ranks, device=trainer.args.device)
        self._trainer = trainer
        self._ranks = ranks
        self._layout = layout
        self._whole = whole
        self._step: list[Pass] = []
        self._size = 0
        self._warned = False

    def hand(self, sizes: list[int]) -> list[Piece]:
        """This rank's pieces of a step whose micro-batches have these sizes."""
        layout, ranks = self._layout, self._ranks
        splits = self.unit is not None and not self._whole
        # A batch sampler of the script's own may give larger micro-batches than its settings say.
        limit = layout.limit if layout.limit < layout.micro_batch else max(sizes)
        if not splits and limit < max(sizes):
            raise Error(
                f"the job began with micro-batches of {layout.micro_batch}, which its loss does "
                f"not allow to be split. Set per_device_train_batch_size={layout.device_batch}"
            )
        full = layout.ranks * layout.accumulation
        if not splits and full % ranks.size and ranks.rank == 0 and not self._warned:
            self._warned = True
            warnings.warn(
                f"the {full} micro-batches of a step stay whole, so that the loss is exactly that "
                f"of the unchanged run, and some of the {ranks.size} ranks wait for the others. "
                f"A number of ranks that divides {full} wastes no time",
                RuntimeWarning,
                stacklevel=2,
            )
        return deal(sizes, ranks.size, limit if splits else None)[ranks.rank]

    def turns(self, step: Step) -> list[Turn]:
        trainer = self._trainer
        self._size = step.sizes[0]
        self._step = passes = [
            self._make(piece, batch, step.sizes[piece.number])
            for piece, batch in zip(step.pieces, step.batches, strict=True)
        ]
        for one in passes:
            moved = send_to_device(one.batch, trainer.args.device, trainer.accelerator.non_blocking)
            one.counted = moved if one.counted is one.batch else one.counted
            one.batch = moved
        self._count_items(passes)
        count = len(step.sizes) // self._layout.ranks
        # Reversed, so that the turns with the fewest passes come first.
        shares = [share_of(range(len(passes)), index, count) for index in reversed(range(count))]
        rest = iter(passes)
        return [
            Turn([next(rest) for _ in share], index == count - 1)
            for index, share in enumerate(shares)
        ]

    def run(self, turn: Turn, model: Any, training_step: Callable[..., Any]) -> torch.Tensor:
        """Returns the loss, scaled so that its mean over today's ranks is the unchanged run's."""
        total = torch.zeros((), device=self.losses.device)
        for one in turn.passes:
            # The loop itself keeps the ranks from joining their gradients in all other turns.
            early = turn.last and one is not turn.passes[-1]
            with _internals.no_sync(self._trainer, model) if early else contextlib.nullcontext():
                loss = self._run_pass(one, model, training_step)
            if one.share:
                loss = loss.detach() * one.share
                self.losses[one.rank] += loss.nan_to_num(0.0, 0.0, 0.0).reshape(())
                total = total + loss
        return total * (self._ranks.size / self._layout.ranks)

    def _make(self, piece: Piece, batch: Any, size: int) -> Pass:
        rows, rank = piece.rows, piece.number % self._layout.ranks
        if not self._layout.regular:
            return Pass(batch, batch if rows else None, len(rows) or 1, rank, None if rows else 0)
        part = take_rows(batch, rows, size) if 0 < len(rows) < size else None
        if part is None or self.unit is None:
            # A batch that has no rows to split goes whole to the rank with its first piece.
            real = bool(rows) and rows.start == 0
            return Pass(batch, batch if real else None, size, rank, float(real))
        share = 1.0 if self.unit == _losses.STEP else len(rows) / size
        if self.unit.kind == "labels":
            share = len(self.unit.labels(part)) / max(len(self.unit.labels(batch)), 1)
        # The mean over no labels would be NaN.
        return Pass(part if share else batch, part, len(rows), rank, share)

    def _count_items(self, passes: list[Pass]) -> None:
        trainer, ranks = self._trainer, self._layout.ranks
        # By rank of the unchanged run, and then the tokens of fillers.
        totals = torch.zeros(ranks + 1, device=self.losses.device)
        for one in passes:
            count = _internals.count_items(
                trainer, one.batch if one.counted is None else one.counted
            )
            if count is None:
                return
            if one.counted is not None:
                totals[one.rank] += count
            else:
                totals[ranks] += _internals.tokens_for_trl(trainer, one.batch)
        if self._ranks.size > 1:
            dist.all_reduce(totals)
        _internals.discount_for_trl(trainer, totals[ranks])
        total = totals[:ranks].sum()
        for one in passes:
            one.items = total if trainer.args.average_tokens_across_devices else totals[one.rank]

    def _run_pass(self, one: Pass, model: Any, training_step: Callable[..., Any]) -> Any:
        trainer, layout = self._trainer, self._layout
        examine, calls = not self.examined, 0

        def backward(original: Callable[..., None], loss: torch.Tensor, **options: Any) -> None:
            nonlocal calls
            calls += 1
            if examine:
                self._examine(loss, one, calls)
            if not layout.regular and one is self._step[0]:
                self._weigh_by_step()
            weight = (one.share or 0.0) * self._ranks.size / layout.ranks
            weight *= _internals.deepspeed_divisor(trainer, options)
            original(loss if weight == 1 else loss * weight, **options)

        with (
            _internals.as_ranks(trainer, layout.ranks),
            _internals.wrapped(trainer.accelerator, backward=backward),
        ):
            # A copy, as many a training_step takes the labels out.
            loss = training_step(model, copy.copy(one.batch), one.items)
        if not calls:
            raise Error(
                f"{type(trainer).__name__}.training_step does not call self.accelerator.backward, "
                "where ptc weighs the loss. Call that in place of loss.backward()"
            )
        return loss

    def _examine(self, loss: torch.Tensor, one: Pass, calls: int) -> None:
        trainer, layout = self._trainer, self._layout
        constants = {1, layout.ranks, trainer.current_gradient_accumulation_steps}
        copies = _internals.is_trl_loss(trainer)
        witness = _losses.Witness(trainer.model, one.batch, one.rows, one.items, constants, copies)
        found = _losses.units(loss, witness) if calls == 1 else set()
        common = set.intersection(*self._ranks.all_gather(found))
        self.unit = _losses.choose(common, _internals.shifts_labels(trainer))
        self.examined = True

    def _weigh_by_step(self) -> None:
        """With no unchanged run to follow, the step's loss is one mean over all of its samples."""
        real = [one for one in self._step if one.share is None]
        unit, layout = self.unit, self._layout
        if unit is None or self._whole:
            raise Error(
                f"global_batch={layout.global_batch} needs micro-batches of unequal sizes, and "
                "this loss cannot be split into those. Choose a multiple of the ranks times "
                f"per_device_train_batch_size, such as {self._ranks.size * layout.limit}"
            )
        counts, total = [1] * len(real), 1
        if unit == _losses.ROWS:
            counts, total = [one.rows for one in real], self._size
        elif unit.kind == "labels":
            counts = [len(unit.labels(one.counted)) for one in real]
            total = max(sum(self._ranks.all_gather(sum(counts))), 1)
        for one, count in zip(real, counts, strict=True):
            one.share = count / total
