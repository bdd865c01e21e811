"""Makes `self.log` give the values of the unchanged run on any number of ranks.

While passes are dealt out, calls are only noted. The ranks then exchange their notes, and each
logs what the unchanged run has: with `sync_dist` the value over all of its ranks, else rank 0's.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.connectors.logger_connector import result as stock
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from ptc.integrations.lightning._dealing import Piece, Turn
from ptc.torch._ranks import Ranks

# More than the error of a sum of shares of samples, and less than any such share.
_ROUNDING = 1e-3


class Note(NamedTuple):
    """A piece's part in one call of `self.log`. `call` is its hook, name and count in the pass."""

    call: tuple[str, str, int]
    options: dict[str, Any]
    piece: Piece
    value: float | None
    dtype: torch.dtype | None
    batch_size: float


class Results(stock._ResultCollection):
    _turn: Turn | None = None
    _notes: Sequence[Note] = ()
    _counts: collections.Counter[tuple[str, str]]

    @contextlib.contextmanager
    def noting(self, turn: Turn) -> Iterator[None]:
        self._turn, self._counts, self._notes = turn, collections.Counter(), list(self._notes)
        try:
            yield
        finally:
            self._turn = None

    @torch.compiler.disable  # type: ignore[misc]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        if self._turn is not None:
            self._note(self._turn, fx, name, value, options)
            return
        if (group := options.get("sync_dist_group")) and f"{fx}.{name}" in self:
            self[f"{fx}.{name}"].meta.sync.group = group  # A snapshot cannot hold it.
        super().log(fx, name, value, **options)

    def metrics(self, on_step: bool) -> Any:
        # Lightning averages the ranks' counts of samples as integers, and so rounds down.
        for _, metric in () if on_step else self.valid_items():
            count = getattr(metric, "cumulated_batch_size", None)
            sync, due = metric.meta.sync, metric.meta.on_epoch and metric._computed is None
            if due and sync.should and not sync.rank_zero_only and count is not None:
                averaged = sync(count) + _ROUNDING if count.is_floating_point() else count
                metric.cumulated_batch_size = averaged.long()
        return super().metrics(on_step)

    def exchange(self, ranks: Ranks) -> dict[int, list[Note]]:
        """All ranks' notes, by the batch that they belong to."""
        own, self._notes = self._notes, ()
        batches = collections.defaultdict(list)
        for notes in ranks.all_gather(own):
            for note in notes:
                batches[note.piece.batch].append(note)
        return dict(sorted(batches.items()))

    def replay(self, trainer: pl.Trainer, notes: list[Note], stock_ranks: int) -> None:
        """Logs one batch's notes."""
        calls = collections.defaultdict(list)
        for note in notes:
            calls[note.call].append(note)
        for (fx, name, _), parts in calls.items():
            options, dtype = parts[0].options, parts[0].dtype
            if not (self.training or _is_synced(parts[0]) or any(n.piece.rank == 0 for n in parts)):
                continue  # Rank 0's stream has ended before the others.
            step, epoch, batch_size = _combined(parts, stock_ranks, trainer.is_global_zero)
            device = trainer.strategy.root_device
            if dtype is None:
                value = trainer.lightning_module.get_submodule(options["metric_attribute"])
                if not math.isnan(step):
                    value._forward_cache = torch.tensor(step, device=device)
            else:
                value = torch.tensor(epoch, dtype=dtype, device=device)
            options = options | {"batch_size": batch_size, "sync_dist_fn": trainer.strategy.reduce}
            super().log(fx, name, value, **options)
            if dtype is not None and step != epoch:
                suffixed = options["add_dataloader_idx"] and self.dataloader_idx is not None
                key = f"{fx}.{name}.{self.dataloader_idx}" if suffixed else f"{fx}.{name}"
                self[key]._forward_cache = torch.tensor(step, dtype=dtype, device=device)

    def _note(self, turn: Turn, fx: str, name: str, value: Any, options: dict[str, Any]) -> None:
        if turn.filler:
            return
        self._counts[fx, name] += 1
        del options["sync_dist_fn"], options["sync_dist_group"]
        reduce = stock._Metadata(fx, name, reduce_fx=options["reduce_fx"]).reduce_fx.__name__
        options["reduce_fx"], size, dtype = reduce, options.pop("batch_size"), None
        if isinstance(value, Metric):
            value = value._forward_cache
        else:
            dtype = torch.promote_types(value.dtype, torch.float32)
            if size is None and options["on_epoch"] and reduce == "mean":
                size = 1 if self.batch is None else extract_batch_size(self.batch)
        number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else None
        samples = sum(piece.samples for piece in turn.pieces)
        for piece in turn.pieces:
            part = piece.samples / samples
            # A script may pass a constant, such as its loader's batch size or 1.
            constant = size is None or size == piece.size or size < piece.samples
            own_size = float(size or 1) * (piece.share if constant else part)
            own = number * part if number is not None and reduce == "sum" else number
            call = (fx, name, self._counts[fx, name])
            assert isinstance(self._notes, list)
            self._notes.append(Note(call, options, piece, own, dtype, own_size))


def _is_synced(note: Note) -> bool:
    """A `Metric` gathers its state by itself, and its value for a step is a rank's own."""
    return note.options["sync_dist"] and not note.options["rank_zero_only"] and bool(note.dtype)


def _combined(notes: list[Note], stock_ranks: int, is_first: bool) -> tuple[float, float, float]:
    """The value for the step, and the value and the batch size that the epoch's gets.

    Lightning reduces them over today's ranks once more, which must change nothing.
    """
    options, synced = notes[0].options, _is_synced(notes[0])
    by_rank = collections.defaultdict(list)
    for note in notes:
        by_rank[note.piece.rank].append(note)
    batches = list(by_rank.values()) if synced else [by_rank[min(by_rank)]]

    def value_of(note: Note) -> float:
        return math.nan if note.value is None else note.value

    if options["reduce_fx"] != "mean":
        reduce = {"sum": math.fsum, "max": max, "min": min}[options["reduce_fx"]]
        total = reduce([value_of(note) for batch in batches for note in batch])  # type: ignore[operator]
        return total, 0.0 if synced and reduce is math.fsum and not is_first else total, 1
    sizes = [sum(note.batch_size for note in batch) for batch in batches]
    means = [
        sum(value_of(note) * note.piece.share for note in batch)
        / sum(note.piece.share for note in batch)
        for batch in batches
    ]
    weighted = sum(mean * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)
    return sum(means) / len(means), weighted, sum(sizes) / (stock_ranks if synced else 1)


def state(results: Results) -> list[dict[str, Any]]:
    """What this rank has accumulated in the running epoch."""
    found = []
    for key, metric in results.items():
        if metric.has_reset:
            continue
        meta = {f.name: getattr(metric.meta, f.name) for f in dataclasses.fields(metric.meta)}
        sync = meta.pop("_sync")
        found.append(
            {
                "key": key,
                "meta": meta | {"reduce_fx": metric.meta.reduce_fx.__name__},
                "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
                "last": metric._forward_cache,
                "sums": {name: getattr(metric, name) for name in metric._defaults},
            }
        )
    return found


def load(trainer: pl.Trainer, results: Results, states: Sequence[list[dict[str, Any]]]) -> None:
    """From every rank's `state`."""
    moved = len(states) != trainer.world_size
    results.clear()
    for saved in states[0 if moved else trainer.global_rank]:
        meta = stock._Metadata(**saved["meta"])
        meta.sync = stock._Sync(fn=trainer.strategy.reduce, **saved["sync"])
        metric = stock._ResultMetric(meta, is_tensor=bool(saved["sums"]))
        metric._update_count, metric._forward_cache = 1, saved["last"]
        for name, value in saved["sums"].items():
            if moved and meta.sync.should and not meta.sync.rank_zero_only:
                shares = (
                    s["sums"][name] for own in states for s in own if s["key"] == saved["key"]
                )
                value = meta.reduce_fx(torch.stack([share.double() for share in shares]))
                value = value.to(torch.promote_types(saved["sums"][name].dtype, torch.float32))
                if meta.is_sum_reduction and not trainer.is_global_zero:
                    value = torch.zeros_like(value)
            setattr(metric, name, value)
        if not metric.is_tensor:
            metric.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        results[saved["key"]] = metric.to(trainer.strategy.root_device)
