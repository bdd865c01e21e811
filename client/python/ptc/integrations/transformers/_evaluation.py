"""Evaluates the micro-batches of the unchanged run, on any number of ranks.

The Trainer's `eval_loss` is a mean of micro-batches' losses. Those depend on how the samples are
grouped, on the repeats that pad the last pass, and on the other ranks' numbers of tokens.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply, send_to_device
from torch.utils import data

from ptc.integrations.transformers import _internals
from ptc.integrations.transformers._dealing import Dealing, Piece, Step
from ptc.integrations.transformers._layout import first_ranks
from ptc.integrations.transformers._source import Source, draw_worker_seed
from ptc.torch._ranks import Ranks
from ptc.torch._session import Session


@contextlib.contextmanager
def as_unchanged(trainer: Any, session: Session | None, loader: Any) -> Iterator[Any]:
    """Gives the loader for `evaluation_loop`, and fits the trainer to it meanwhile."""
    if session is None or first_ranks(session) == session.ranks.size:
        yield loader
        return
    original = _internals.original_of(loader)
    if original is None or not original.batch_size or not trainer.accelerator.even_batches:
        warnings.warn(
            "this evaluation's results may depend on the number of ranks. To avoid that, give it a "
            "prepared DataLoader with a batch_size, and leave even_batches on",
            RuntimeWarning,
            stacklevel=2,
        )
        yield loader
        return
    rounds = _Rounds(trainer, session.ranks, first_ranks(session), original)
    with _internals.evaluating(trainer, rounds):
        yield rounds


def _rounds(sizes: list[int], ranks: int) -> list[list[int]]:
    """Groups micro-batches that run at once. The Trainer can gather only equal sizes."""
    rounds = []
    for _, group in itertools.groupby(range(len(sizes)), sizes.__getitem__):
        numbers = list(group)
        rounds += [numbers[at : at + ranks] for at in range(0, len(numbers), ranks)]
    return rounds


class _Rounds:
    """A loader that gives each rank the next micro-batch, or a filler if the round has too few.

    Attributes:
        ranks: Of the unchanged run.
        items: The `num_items_in_batch` of the current micro-batch.
        end_of_dataloader, remainder: What Accelerate reads of the loader in use.
    """

    def __init__(self, trainer: Any, ranks: Ranks, first: int, loader: data.DataLoader[Any]):
        config = trainer.accelerator.dataloader_config
        size = loader.batch_size or 1
        size = size // first if config.split_batches else size
        # So many micro-batches are whole passes of the unchanged run, and whole rounds of ours.
        window = math.lcm(first, ranks.size)
        dealing = Dealing(first, size, size * window, self._hand)
        self._source = Source(loader, config, dealing, ranks, trainer.args.seed, size)
        self._trainer = trainer
        self._ranks = ranks
        self._pass_size = first * size
        # For each micro-batch of the round that is in a padded pass: that pass's real samples,
        # and the micro-batch's place in it.
        self._cuts: list[tuple[int, int] | None] = []
        self.ranks = first
        self.dataset = loader.dataset
        self.items: torch.Tensor | None = None
        self.end_of_dataloader = False
        self.remainder = 0

    def __len__(self) -> int:
        if self._source.passes is None:
            raise TypeError("the dataset has no length")
        return -(-self._source.passes * self.ranks // self._ranks.size)

    def __iter__(self) -> Iterator[Any]:
        trainer, samples = self._trainer, 0
        draw_worker_seed()
        for step in self._source.steps(0):
            batches = [send_to_device(batch, trainer.args.device) for batch in step.batches]
            counts = self._count_items(step, batches)
            last_pass, real = len(step.sizes), 0
            if step.cursor["ended"]:
                last_pass -= self.ranks
                real = self._real_samples(samples + sum(step.sizes[:last_pass]))
            samples += sum(step.sizes)
            rounds = _rounds(step.sizes, self._ranks.size)
            for numbers, piece, batch in zip(rounds, step.pieces, batches, strict=True):
                self._cuts = [
                    (real, number - last_pass) if real and number >= last_pass else None
                    for number in numbers
                ]
                self.items = None if counts is None else counts[piece.number]
                self.end_of_dataloader = step.cursor["ended"] and numbers is rounds[-1]
                yield batch

    def gather(self, original: Callable[[Any], Any], drops_repeats: bool, value: Any) -> Any:
        """Leaves out the fillers, and the padding where the unchanged run does so."""

        def keep(gathered: Any) -> Any:
            rows = len(gathered) // self._ranks.size
            kept = (
                min(max(cut[0] - cut[1] * rows, 0), rows) if cut and drops_repeats else rows
                for cut in self._cuts
            )
            return gathered[: sum(kept)]

        gathered = original(value)
        # Objects come as one list for all ranks, and tensors in the structure that they had.
        objects = getattr(original, "keywords", {}).get("use_gather_object")
        return keep(gathered) if objects else recursively_apply(keep, gathered)

    def _hand(self, sizes: list[int]) -> list[Piece]:
        rank = self._ranks.rank
        return [
            Piece(numbers[rank], range(sizes[numbers[rank]]))
            if rank < len(numbers)
            else Piece(numbers[0], range(0))
            for numbers in _rounds(sizes, self._ranks.size)
        ]

    def _real_samples(self, before: int) -> int:
        """The samples of the last pass that are no repeats; 0 if Accelerate would not know."""
        source = self._source
        if isinstance(self.dataset, data.IterableDataset):
            if source.dispatches:
                return source.samples_read - before
            if self.ranks > 1 or source.passes is None:
                return 0
        size = len(self.dataset)  # type: ignore[arg-type]
        return 0 if source.loader.drop_last else size % self._pass_size

    def _count_items(self, step: Step, batches: list[Any]) -> torch.Tensor | None:
        """The `num_items_in_batch` of each of the window's micro-batches."""
        trainer = self._trainer
        counts = torch.zeros(len(step.sizes), device=trainer.args.device)
        for piece, batch in zip(step.pieces, batches, strict=True):
            count = _internals.count_items(trainer, batch)
            if count is None:
                return None
            counts[piece.number] += count if piece.rows else 0
        if self._ranks.size > 1:
            dist.all_reduce(counts)
        if not trainer.args.average_tokens_across_devices:
            return counts
        return counts.view(-1, self.ranks).sum(1).repeat_interleave(self.ranks)
