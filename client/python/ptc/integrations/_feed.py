"""Gives a framework's loop this rank's micro-batches, from the loader that the script made."""

import collections
import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils import data

from ptc._errors import Error
from ptc.integrations._batching import Batching
from ptc.integrations._readers import EpochBatches, index_reader
from ptc.integrations._streams import Arrange, Stream
from ptc.torch import _random, _values
from ptc.torch._fetcher import Fetcher, Request, unchanged
from ptc.torch._ranks import Ranks

_WHAT_RESUMES = (
    "An iterable dataset must yield the whole stream on every rank, and either the same samples "
    "each time it is read or, with num_workers=0, have state_dict and load_state_dict. "
    "A sampler must give the same order on every rank and in every start, so seed it"
)


class Cursor(TypedDict):
    """A place between two steps. An adapter saves that of its last pass, in a `RankZero`."""

    epoch: int
    # How many steps of the epoch are done, and whether those are all.
    steps: int
    ended: bool
    # Of the next step's samples, to prove that a restart has found them again.
    digest: str | None
    # The state of an iterable dataset that has one.
    dataset: Any


@dataclasses.dataclass(frozen=True)
class Pass:
    """One forward and backward pass of this rank.

    Attributes:
        batch: Collated, and pinned if the loader says so.
        weight: As in `ptc.MicroBatch`; it takes the place of any division by the accumulation.
        size: The number of samples; 0 for a filler.
        index: Among the passes of its step.
        count: Of those passes. It is the same on all ranks.
        fill: The step's original batches, as a share of a full step's. A framework that divides a
            short step's loss as it does a full one's multiplies the weight by this.
        cursor: The place after its step.
    """

    batch: Any
    weight: float
    size: int
    index: int
    count: int
    fill: float
    cursor: Cursor

    @property
    def ends_step(self) -> bool:
        return self.index == self.count - 1

    @property
    def ends_epoch(self) -> bool:
        return self.ends_step and self.cursor["ended"]


class _Step(NamedTuple):
    """Its original batches, and the dataset's state before them. An epoch ends in an empty one."""

    batches: list[Sequence[Any]]
    digest: str | None
    state: Any


_END = _Step([], None, None)


class Feed:
    """Reads the dataset of `loader`, with its collator and workers. All ranks iterate together.

    It draws nothing from the global random generators. What the dataset and the collator draw from
    them follows from `seed` and the position in training.

    Args:
        limit: The most samples of a micro-batch: the script's batch per device today.
        place: The data rank and the number of them; by default the job's.
        exact: The loss is the same however a step is cut, so a new cut needs no warning.

    Attributes:
        whole: Keep the original batches whole on any number of ranks, for a loss that a new cut
            would change. Some ranks then run fillers. It counts from the next step that is read.
    """

    def __init__(
        self,
        loader: data.DataLoader[Any],
        ranks: Ranks,
        batching: Batching,
        *,
        limit: int,
        seed: int,
        place: tuple[int, int] | None = None,
        exact: bool = False,
    ) -> None:
        self._loader = loader
        self._ranks = ranks
        self._batching = batching
        self._limit = limit
        self._seed = seed
        self._place = place or (ranks.job.data_rank, ranks.job.data_size)
        self._warn = not exact and batching.regular and ranks.rank == 0
        self._checked = False
        self.whole = False
        self._requests = EpochBatches()
        self._reader: data.DataLoader[Any] | None = None

    def indexed(
        self,
        batches: Iterable[Sequence[Any]],
        epoch: int,
        *,
        skip: int = 0,
        cursor: Cursor | None = None,
    ) -> Iterator[Pass]:
        """An epoch of a map-style dataset, whose original batches of indices are `batches`.

        It leaves out the first `skip` steps. With the saved `cursor`, it checks that the order
        goes on as it did. A cursor of another place is ignored.
        """
        rest = itertools.islice(self._batching.steps(batches), skip, None)
        steps = itertools.chain((_Step(s, _digest(s), None) for s in rest), [_END])
        waiting: collections.deque[Pass] = collections.deque()

        def requests() -> Iterator[Request]:
            for one in self._passes(self._check(steps, epoch, skip, cursor), epoch, skip):
                waiting.append(one)
                yield one.batch

        self._requests.source = requests()
        for batch in self._index_reader():
            yield dataclasses.replace(waiting.popleft(), batch=batch)

    def streamed(
        self,
        epoch: int,
        *,
        skip: int = 0,
        cursor: Cursor | None = None,
        arrange: Arrange = unchanged,
    ) -> Iterator[Pass]:
        """The same for an iterable dataset. By default the loader's batches are the original ones.

        Call the dataset's `set_epoch` first if the framework does. The cursor that ended the epoch
        before counts too. Without a cursor, the skipped steps are read again.
        """
        steps = self._open(epoch, skip, cursor, arrange)
        for one in self._passes(self._check(steps, epoch, skip, cursor), epoch, skip):
            with _random.preserved():
                _random.seed_all((*one.batch.keys[0], 0))
                batch = self._loader.collate_fn(list(one.batch))
            if self._loader.pin_memory and torch.cuda.is_available():
                batch = data._utils.pin_memory.pin_memory(batch)
            yield dataclasses.replace(one, batch=batch)

    def _passes(self, steps: Iterator[_Step], epoch: int, skip: int) -> Iterator[Pass]:
        """With a `Request` in place of each batch."""
        batching = self._batching
        for number, (step, following) in enumerate(itertools.pairwise(steps), skip):
            cursor = Cursor(
                epoch=epoch,
                steps=number + 1,
                ended=not following.batches,
                digest=following.digest,
                dataset=following.state,
            )
            items = list(itertools.chain.from_iterable(step.batches))
            ends = itertools.accumulate(map(len, step.batches), initial=0)
            places = [range(*span) for span in itertools.pairwise(ends)]
            whole = self.whole or len(places) % self._place[1] == 0
            if self._warn and not (whole and batching.fits(self._limit)):
                self._warn_of_cut()
            share = batching.share(places, *self._place, self._limit, whole)
            fill = len(places) / batching.batches
            for index, (part, weight) in enumerate(share):
                keys = [(self._seed, epoch, number, place) for place in part]
                request = Request((items[place] for place in part), keys)
                size = len(part) if weight else 0
                yield Pass(request, weight, size, index, len(share), fill, cursor)

    def _check(
        self, steps: Iterator[_Step], epoch: int, skip: int, cursor: Cursor | None
    ) -> Iterator[_Step]:
        first = next(steps, _END)
        if not self._checked:
            self._checked = True
            if len(set(self._ranks.all_gather(first.digest))) > 1:
                raise Error(f"the training data differs from rank to rank. {_WHAT_RESUMES}")
        if cursor and _is_at(cursor, epoch, skip) and cursor["digest"] != first.digest:
            raise Error(
                f"after {skip} steps of epoch {epoch}, the training data is not what it was when "
                f"the job saved. {_WHAT_RESUMES}"
            )
        yield first
        yield from steps

    def _open(
        self, epoch: int, skip: int, cursor: Cursor | None, arrange: Arrange
    ) -> Iterator[_Step]:
        stream = Stream(self._loader, self._batching.micro_batch, self._seed)
        # A step that ends within a batch of the loader has no state of its own.
        stream.stateful &= self._batching.regular

        def read(first: int) -> Iterator[_Step]:
            steps = self._batching.steps(arrange(stream.batches(epoch)))
            return self._read(steps, stream.state, epoch, first)

        if stream.stateful and cursor and cursor["dataset"] is not None:
            after_end = cursor["ended"] and (cursor["epoch"] + 1, 0) == (epoch, skip)
            if after_end or _is_at(cursor, epoch, skip):
                stream.dataset.load_state_dict(cursor["dataset"])
                return read(skip)
        steps = read(0)
        if not self._checked and not stream.stateful and not stream.repeats:
            trial, first = next(read(0)), next(steps)
            if trial.digest != first.digest:
                name = type(stream.dataset).__name__
                raise Error(f"{name} gave other samples when it was read again. {_WHAT_RESUMES}")
            steps = itertools.chain([first], steps)
        return itertools.islice(steps, skip, None)

    def _read(
        self,
        steps: Iterator[list[Sequence[Any]]],
        state: Callable[[], Any],
        epoch: int,
        first: int,
    ) -> Iterator[_Step]:
        for number in itertools.count(first):
            before = state()
            with _random.preserved():
                _random.seed_all((self._seed, epoch, number))
                batches = next(steps, [])
            if not batches:
                yield _Step([], None, state())
                return
            yield _Step(batches, _digest(batches), before)

    def _index_reader(self) -> data.DataLoader[Any]:
        """One for all epochs, so that persistent workers stay."""
        if self._reader is None:
            loader = self._loader
            fetcher = Fetcher(loader.dataset, loader.collate_fn)
            generator = torch.Generator().manual_seed(_random.seed_of((self._seed, self._place[0])))
            self._reader = index_reader(loader, fetcher, self._requests, unchanged, generator)
        return self._reader

    def _warn_of_cut(self) -> None:
        self._warn = False
        warnings.warn(
            f"{self._place[1]} ranks cannot share this step's micro-batches of "
            f"{self._batching.micro_batch} as they are, so such steps are cut again and weighted "
            "by samples. A loss that is a mean over samples stays the same. One that is a mean "
            "over tokens of unequal samples, or that compares samples, changes a little",
            RuntimeWarning,
            stacklevel=2,
        )


def _is_at(cursor: Cursor, epoch: int, steps: int) -> bool:
    return (cursor["epoch"], cursor["steps"]) == (epoch, steps)


def _digest(batches: list[Sequence[Any]]) -> str:
    """Of a step's first and last samples, which costs little and tells two orders apart."""
    ends = _values.encode("a training sample", (batches[0][0], batches[-1][-1]))
    return hashlib.sha256(ends.array.tobytes()).hexdigest()
