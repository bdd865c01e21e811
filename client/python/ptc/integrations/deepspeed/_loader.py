"""The loader that a script trains on in a job."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, Self

import torch
from deepspeed.utils import logger
from torch.utils import data

from ptc._errors import Error
from ptc.integrations._feed import Cursor, Feed, Pass
from ptc.integrations.deepspeed import _internals, _order
from ptc.integrations.deepspeed._caller import Caller
from ptc.integrations.deepspeed._run import Run


class Loader:
    """Yields this rank's micro-batches of each step. Other attributes are the original's.

    A read that cannot be for training, as under `torch.no_grad`, gets the original's batches.
    """

    def __init__(self, original: Any, run: Run) -> None:
        self._original = original
        self._run = run
        self._loader = loader = _internals.torch_loader(original)
        self._sampler = _sampler_of(loader, run)
        fields = dataclasses.asdict(run.batching)
        self._batching = _order.Accumulation(**fields, carried=lambda: run.epochs.carried)
        seed = run.session.constant("deepspeed seed", torch.initial_seed())
        self._feed = Feed(loader, run.session.ranks, self._batching, limit=run.limit, seed=seed)
        self._feed.whole = run.whole_batches

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __len__(self) -> int:
        """The micro-batches of a whole epoch on each of today's ranks."""
        batching = self._batching
        if self._sampler is None:
            samples, batches = len(self._loader.dataset), len(self._loader)  # type: ignore[arg-type]
        else:
            samples = _order.rank_samples(self._sampler, batching, self._loader.drop_last)
            batches = batching.ranks * -(-samples // batching.micro_batch)
        return batching.epoch_passes(
            batches, samples, self._run.session.ranks.size, self._run.limit
        )

    def __iter__(self) -> Iterator[Any]:
        return _Read(self)

    def _open(self, caller: Caller) -> Iterator[Any]:
        epochs = self._run.epochs
        trains = (caller.loops or caller.repeats) and torch.is_grad_enabled() and not epochs.open
        if not trains or epochs.was_idle():
            return iter(self._original)
        epoch = epochs.number(caller.epoch, getattr(self._sampler, "epoch", None))
        if caller.repeats:
            epoch = max(epoch, epochs.first_unfinished)
        if epoch < epochs.first_unfinished:
            if self._run.session.ranks.rank == 0:
                logger.warning(
                    f"ptc: the job has finished epoch {epoch}, so it has no batches. If the code "
                    "after an epoch needs some, loop over ptc.integrations.deepspeed."
                    "remaining_epochs(engine, count) in place of range(count)"
                )
            epochs.last = epoch
            return iter(())
        return self._train(epoch, caller)

    def _train(self, epoch: int, caller: Caller) -> Iterator[Any]:
        run = self._run
        cursor = run.begin_epoch(epoch, counts=caller.counts)
        skip = cursor["steps"] if cursor and not cursor["ended"] else 0
        if not skip and self._loader.generator is None:
            # The original draws a seed for its workers, so dropout would differ without this.
            torch.empty((), dtype=torch.int64, device="cpu").random_()
        # A script that resumes by itself passes over the batches that it has trained on. After a
        # restart they are gone already, so it gets the first one again in place of each.
        repeats = run.engine.global_steps * max(run.batching.batches, run.passes) if skip else 0
        may_pass_over = not run.session.resumes and not run.has_trained
        passed_over = False
        for one in self._passes(epoch, skip, cursor):
            # Passing over whole steps before the job's first one is the same on any ranks.
            trainable = not passed_over or (may_pass_over and one.index == 0)
            for _ in range(repeats + 1):
                run.offer(one if trainable else None)
                yield one.batch
                if trained := trainable and run.batch is None:
                    break
            passed_over, repeats = not trained, 0
            may_pass_over &= passed_over
            # At an epoch's end the step stays open, so that what the script does there counts.
            if not one.ends_epoch:
                run.end_step()
        run.offer(None)

    def _passes(self, epoch: int, skip: int, cursor: Cursor | None) -> Iterator[Pass]:
        if self._sampler is None:
            return self._feed.streamed(epoch, skip=skip, cursor=cursor)
        batches = _order.original_batches(self._sampler, self._batching, self._loader.drop_last)
        return self._feed.indexed(batches, epoch, skip=skip, cursor=cursor)


class _Read:
    """Chooses its batches when the first is asked for, since only then is it known who asks."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._loader._open(Caller.of(sys._getframe(1)))
        return next(self._batches)


def _sampler_of(loader: data.DataLoader[Any], run: Run) -> data.DistributedSampler[Any] | None:
    """None for an iterable dataset. Refuses a loader whose batches other ranks cannot work out."""
    sampler, micro_batch = loader.sampler, run.batching.micro_batch
    if loader.batch_size is None:
        raise Error("the loader needs a batch_size; ptc cannot share out a batch_sampler's batches")
    if loader.batch_size != micro_batch and not run.session.resumes:
        raise Error(
            f"the loader has batches of {loader.batch_size}, but the config has micro-batches of "
            f"{micro_batch}, so the global batch is unclear. Make them equal"
        )
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    if type(sampler) is not data.DistributedSampler:
        raise Error(
            f"ptc cannot tell the order of a {type(sampler).__name__} on other ranks; pass "
            "sampler=torch.utils.data.DistributedSampler(dataset) to the DataLoader"
        )
    ranks = run.session.ranks
    if (sampler.rank, sampler.num_replicas) != (ranks.rank, ranks.size):
        raise Error(
            f"the sampler is for rank {sampler.rank} of {sampler.num_replicas}, but this is rank "
            f"{ranks.rank} of {ranks.size}; leave out its rank and num_replicas"
        )
    return sampler
