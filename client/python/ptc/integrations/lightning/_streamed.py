"""Reads a loader that can only be iterated, such as that of an iterable dataset.

Such a loader splits the data between the ranks by itself. So each stream of the unchanged run is
read as that run's rank would read it, and a restart reads its epoch again up to where it was.
"""

import contextlib
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from ptc._errors import Error
from ptc.integrations.lightning import _loaders
from ptc.integrations.lightning._dealing import Dealer, Turn
from ptc.integrations.lightning._feed import CPU, ByRank, Feed, Pass, Round, with_generators
from ptc.torch import _random, _values
from ptc.torch._ranks import Ranks

_FINGERPRINT_NUMBERS = 16

# Makes a new loader for a rank of the unchanged run.
Make = Callable[[int], Any]


def why_not_resumable(make: Make, ranks: Ranks, stock_ranks: int) -> str | None:
    """Every rank reads rank 0's first batch twice. They must all find the same."""
    digests = []
    for _ in range(2):
        with _random.preserved(), _loaders.as_rank(0, stock_ranks):
            _random.seed_all((0,))
            memory = _loaders.Memory(loader := make(0))
            before = memory.state()
            first = _values.encode("a batch of the data", next(iter(loader), None))
            memory.load(before)
        digests.append(hashlib.sha256(first.array.tobytes()).digest())
    found = ranks.all_gather(digests)
    if any(first != second for first, second in found):
        return (
            "it gives other samples each time it is read. ptc resumes an epoch by reading it "
            "again, so `__iter__` must start anew, and shuffle only by a seed and the epoch"
        )
    if len({first for first, _ in found}) > 1:
        return (
            "it is bound to the rank that made it, so no other can take its share over. Split the "
            "data inside `train_dataloader` or `__iter__`, by `trainer.global_rank` and "
            "`trainer.world_size` or by `torch.distributed.get_rank()` and `get_world_size()`"
        )
    return None


class StreamedFeed(Feed):
    """With a dealer, one rank reads each stream, and sends its samples to the others."""

    def __init__(
        self, loader: Any, make: Make, ranks: Ranks, stock_ranks: int, dealer: Dealer | None
    ) -> None:
        super().__init__(loader, ranks, stock_ranks, dealer)
        self._batched = is_batched(loader)
        self._memory = _loaders.Memory(loader)
        self._loaders = {ranks.rank: loader}
        if dealer is not None:
            with _random.preserved():
                self._loaders = {rank: self._uncollated(make(rank)) for rank in self._own}
        self._memories = {rank: _loaders.Memory(own) for rank, own in self._loaders.items()}

    def __len__(self) -> int:
        with _loaders.as_rank(self.ranks.rank % self.stock_ranks, self.stock_ranks):
            return len(self.loader)

    def start_workers(self) -> None:
        if self.dealer is None and getattr(self.loader, "persistent_workers", False):
            iter(self.loader)

    def _memory_state(self) -> ByRank:
        return {rank: memory.state() for rank, memory in self._memories.items()}

    def _load_memory(self, states: ByRank) -> None:
        for rank, memory in self._memories.items():
            memory.load(states[rank])

    def _start(self, resume: dict[str, Any] | None) -> Iterator[Round]:
        if self.dealer is not None:
            self._pass_changes_on()
        if resume:
            origins = {rank: resume["origins"][rank] for rank in self._memories}
            self._load_memory({rank: origin["memory"] for rank, origin in origins.items()})
        else:
            states, memories = _random.states(CPU), self._memory_state()
            states = states if self.dealer is None else self.ranks.broadcast(states)
            origins = {rank: {"random": states, "memory": memories[rank]} for rank in memories}
        rank = self.ranks.rank
        with _random.preserved() if resume else contextlib.nullcontext():
            if self.dealer is not None:
                return self._dealt_rounds(origins, resume)
            if resume:
                _random.resume(CPU, origins[rank]["random"])
            batches = _skip(iter(self.loader), resume, rank, _fingerprint)
        return (
            Round(number, [Pass(batch, Turn(()))], origins, {rank: _fingerprint(batch)})
            for number, batch in enumerate(batches, resume["done"] if resume else 0)
        )

    def _pass_changes_on(self) -> None:
        """The script's calls, such as `set_epoch`, have reached only the loader that it knows."""
        for rank, own in self._loaders.items():
            self._memories[rank].change(self._memory.changes())
            for part in (lambda loader: getattr(loader, "dataset", None), _loaders.sampler_of):
                known: Any = part(self.loader)
                if hasattr(known, "set_epoch") and hasattr(known, "epoch"):
                    copy: Any = part(own)
                    copy.set_epoch(known.epoch)

    def _dealt_rounds(self, origins: ByRank, resume: dict[str, Any] | None) -> Iterator[Round]:
        after_start: list[_random.States] = []
        streams = {}
        for rank, origin in origins.items():
            batches = with_generators(self._read(rank, after_start), origin["random"])
            head = list(itertools.islice(batches, 1))
            streams[rank] = _skip(itertools.chain(head, batches), resume, rank, self._mark)
        if self.ranks.rank == 0 and after_start:
            # As in the unchanged run, so that a shuffle by the global generators is not repeated.
            _random.resume(CPU, after_start[0])
        done = resume["done"] if resume else 0
        rounds = self._dealt(self._rows(streams), self.groups(), done, origins)
        return itertools.starmap(self._collated, rounds)

    def _mark(self, samples: Sequence[Any]) -> list[Any]:
        with _random.preserved():
            return _fingerprint(self._collate(samples))

    def _read(self, rank: int, after_start: list[_random.States]) -> Iterator[list[Any]]:
        with _loaders.as_rank(rank, self.stock_ranks):
            batches = iter(self._loaders[rank])
        for number in itertools.count():
            with _loaders.as_rank(rank, self.stock_ranks):
                taken = list(itertools.islice(batches, 1))
            if not taken:
                return
            if number == 0:
                after_start.append(_random.states(CPU))
            yield taken[0] if self._batched else taken

    def _rows(self, streams: ByRank) -> Iterator[list[Any]]:
        """Training ends with the shortest stream, and evaluation with the longest."""
        assert self.dealer is not None
        ended = all if self.dealer.same_sizes else any
        while True:
            row = {rank: next(stream, None) for rank, stream in streams.items()}
            if self.ranks.size > 1:
                # A plain pickle of a sample that is a view would hold the whole tensor.
                for part in self.ranks.all_gather(_values.dumps("a sample of the data", row)):
                    row.update(_values.decode(part))
            if ended(batch is None for batch in row.values()):
                return
            yield [row[rank] or [] for rank in range(self.stock_ranks)]

    def _uncollated(self, loader: Any) -> Any:
        return (
            _loaders.changed(loader, collate_fn=list, pin_memory=False) if self._batched else loader
        )

    def _collate(self, samples: Sequence[Any]) -> Any:
        return self.loader.collate_fn(list(samples)) if self._batched else samples[0]

    def _collated(self, round_: Round, row: list[Sequence[Any]]) -> Round:
        if round_.passes and self.dealer is not None and not self.dealer.same_sizes:
            round_.marks = {rank: self._mark(row[rank]) for rank in self._own}
        for at, (samples, turn) in enumerate(round_.passes):
            batch = self._collate(samples)
            if self._batched and self.loader.pin_memory and torch.cuda.is_available():
                batch = torch.utils.data._utils.pin_memory.pin_memory(batch)
            round_.passes[at] = Pass(batch, turn)
        return round_


def _skip(
    batches: Iterator[Any], resume: dict[str, Any] | None, rank: int, mark: Callable[[Any], object]
) -> Iterator[Any]:
    if resume:
        last = list(itertools.islice(batches, resume["done"] - 1, resume["done"]))
        if not last or mark(last[0]) != resume["marks"][rank]:
            warnings.warn(
                f"read again, batch {resume['done'] - 1} of this epoch is not what it was when the "
                "job saved. Random transforms explain that. If the order has changed instead, the "
                "epoch repeats some samples and misses others: shuffle by a seed and the epoch",
                RuntimeWarning,
                stacklevel=2,
            )
    return batches


def _fingerprint(batch: Any) -> list[Any]:
    """The first numbers of a batch's tensors, which cost little and tell two batches apart."""
    leaves = pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    tensors = (leaf for leaf in leaves if type(leaf) is torch.Tensor and not leaf.is_sparse)
    return [repr(tensor.flatten()[:_FINGERPRINT_NUMBERS].tolist()) for tensor in tensors]


def is_batched(loader: object) -> bool:
    """Whether the loader's batches can be had as lists of samples."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
    )


def refusal(loader: object, reason: str) -> Error:
    name = type(getattr(loader, "dataset", loader)).__name__
    return Error(f"the training data, a {name}, cannot be resumed: {reason}")
