"""Trains one `batch_idx` of the unchanged run in as many passes as this rank has been dealt."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.loops.optimization import automatic
from lightning.pytorch.loops.utilities import _block_parallel_sync_behavior
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils import _pytree as pytree

from ptc._errors import Error
from ptc.integrations.lightning import _attributes
from ptc.integrations.lightning._feed import Pass, Round
from ptc.integrations.lightning._internals import data, metrics
from ptc.integrations.lightning._internals.module import watched

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
# The modules of callbacks that have those hooks, but look neither at the batch nor at its outputs.
_BLIND = tuple(
    f"lightning.pytorch.callbacks.{module}"
    for module in (
        "callback",
        "device_stats_monitor",
        "lr_monitor",
        "model_checkpoint",
        "progress.",
        "timer",
        "weight_averaging",
    )
)


def needs_every_batch(trainer: pl.Trainer) -> bool:
    """Whether each `batch_idx` must have passes of its own on every rank.

    If not, a whole step is dealt at once, and more ranks mean fewer passes and not smaller ones.
    """
    module = trainer.lightning_module
    hooks = [getattr(callback, hook) for callback in trainer.callbacks for hook in _BATCH_HOOKS]
    return (
        any(not getattr(hook, "__module__", "").startswith(_BLIND) for hook in hooks)
        or any(is_overridden(hook, module) for hook in _BATCH_HOOKS)
        or bool(data.batch_norms(module))
    )


def advance(loop: Any, fetcher: data.Fetcher) -> None:
    """In the place of `_TrainingEpochLoop.advance`, with the same hooks in the same order."""
    trainer, progress = loop.trainer, loop.batch_progress
    round_: Round = next(fetcher)[0]
    batch_idx = loop.batch_idx + 1
    progress.is_last_batch = fetcher.done
    passes = [Pass(_on_device(trainer, batch), turn) for batch, turn in round_.passes]
    _warn(trainer, passes)
    shown = _joined([one.batch for one in passes if not one.turn.filler] or [p[0] for p in passes])

    progress.increment_ready()
    trainer._logger_connector.on_batch_start(shown)
    before = _stamp(shown)
    skips_epoch = _start_batch(trainer, shown, batch_idx) == -1
    if _stamp(shown) != before:
        # A hook edits batches in place, as for mixup, so it must get those that are trained on.
        for one in passes:
            if one.batch is not shown:
                _start_batch(trainer, one.batch, batch_idx)

    outputs = None
    if skips_epoch:
        progress.increment_by(0, is_last_batch=True)
    else:
        progress.increment_started()
        with trainer.profiler.profile("run_training_batch"):
            outputs = _train(loop, passes, batch_idx, round_.number) if passes else {}
        loop._results.batch, loop._results.batch_size = shown, None
    progress.increment_processed()
    loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    if loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if skips_epoch:
        raise StopIteration
    call._call_callback_hooks(trainer, "on_train_batch_end", outputs, shown, batch_idx)
    call._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, shown, batch_idx)
    trainer._logger_connector.on_batch_end()
    progress.increment_completed()
    trainer._logger_connector.update_train_step_metrics()


class Optimization(automatic._AutomaticOptimization):
    """Gives the optimizer one closure for all passes, so that clipping and scaling see them all."""

    # Each pass of the batch that is being trained, with the arguments of its `training_step`.
    passes: list[tuple[Pass, Any]] | None = None
    # Whether they are all the passes of their step.
    whole_step = False
    # Whether any loss has gone through the strategy's `backward`, and so has been weighted.
    has_weighted = False

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        if self.passes is None:
            return super()._make_closure(kwargs, optimizer, batch_idx)
        trainer, passes = self.trainer, self.passes
        zero_grad = self._make_zero_grad_fn(0 if self.whole_step else batch_idx, optimizer)
        backward = self._make_backward_fn(optimizer)

        def run_passes() -> Any:
            results = []
            with contextlib.ExitStack() as later_passes:
                for at, (one, arguments) in enumerate(passes):
                    if at == 1:
                        later_passes.enter_context(_statistics_kept(trainer))
                    step = self._make_step_fn(arguments)
                    closure = automatic.Closure(step, backward, None if at else zero_grad)
                    unsynced = _block_parallel_sync_behavior(trainer.strategy, at < len(passes) - 1)
                    with unsynced, _weighted(trainer, one):
                        results.append(closure.closure())
            _log(trainer)
            outputs = _joined_outputs([r.asdict() for r in results], [one for one, _ in passes])
            loss = outputs.pop("loss")
            if loss is not None and not self.whole_step:
                # A rank's own loss says little if shares are uneven, so hooks get that of all.
                loss = _mean_loss(trainer, [r.loss for r in results], [one for one, _ in passes])
            return automatic.ClosureResult(loss, extra=outputs)

        return automatic.Closure(run_passes)


def _train(loop: Any, passes: list[Pass], batch_idx: int, number: int) -> Any:
    trainer, optimization = loop.trainer, loop.automatic_optimization
    trainer.fit_loop.keeper.module.synchronize_trainable()
    indices = [batch_idx - number + one.turn.pieces[0].batch for one in passes]
    arguments = [
        loop._build_kwargs(collections.OrderedDict(), one.batch, index)
        for one, index in zip(passes, indices, strict=True)
    ]
    if not trainer.lightning_module.automatic_optimization:
        with _weighted(trainer, passes[0]):
            outputs = loop.manual_optimization.run(arguments[0])
        stepped = trainer.fit_loop.keeper.has_stepped
        if stepped and not optimization.has_weighted and trainer.world_size > 1:
            raise Error(
                "training_step has stepped an optimizer without `self.manual_backward`, so nothing "
                f"has averaged the gradients of the {trainer.world_size} ranks. Call "
                "`self.manual_backward(loss)` in place of `loss.backward()`"
            )
        _log(trainer)
        return outputs
    optimization.passes = list(zip(passes, arguments, strict=True))
    try:
        return optimization.run(trainer.optimizers[0], batch_idx, arguments[0])
    finally:
        optimization.passes = None


def _weight(trainer: pl.Trainer, one: Pass) -> float:
    """DDP averages over today's ranks, where the unchanged run averages over its own."""
    share = 0.0 if one.turn.filler else sum(piece.share for piece in one.turn.pieces)
    return float(share * trainer.world_size / trainer.fit_loop.keeper.data.stock_ranks)


def _mean_loss(trainer: pl.Trainer, losses: list[torch.Tensor], passes: list[Pass]) -> torch.Tensor:
    weighted = [loss * _weight(trainer, one) for loss, one in zip(losses, passes, strict=True)]
    mean = torch.stack(weighted).sum(0) / int(trainer.world_size)
    dist.all_reduce(mean)
    return mean


@contextlib.contextmanager
def _weighted(trainer: pl.Trainer, one: Pass) -> Iterator[None]:
    strategy, results = trainer.strategy, trainer.fit_loop.epoch_loop._results
    weight = _weight(trainer, one)
    backward: Callable[..., Any] = strategy.backward

    def weighted_backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        trainer.fit_loop.epoch_loop.automatic_optimization.has_weighted = True
        return backward(loss * weight, *args, **kwargs)

    results.batch = one.batch
    with (
        metrics.uncounted(trainer) if one.turn.filler else contextlib.nullcontext(),
        results.noting(one.turn),
        watched(trainer._ptc, "training_step"),
        mock.patch.object(strategy, "backward", weighted_backward),
    ):
        yield


@contextlib.contextmanager
def _statistics_kept(trainer: pl.Trainer) -> Iterator[None]:
    """DDP keeps rank 0's running statistics, which in the unchanged run see one pass a batch."""
    norms = data.batch_norms(trainer.lightning_module)
    buffers = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    yield
    for buffer, before in buffers:
        buffer.copy_(before)


def _log(trainer: pl.Trainer) -> None:
    results = trainer.fit_loop.epoch_loop._results
    for notes in results.exchange(trainer._ptc.session.ranks).values():
        results.replay(trainer, notes, trainer.fit_loop.keeper.data.stock_ranks)


def _warn(trainer: pl.Trainer, passes: list[Pass]) -> None:
    run, stock_ranks = trainer._ptc, trainer.fit_loop.keeper.data.stock_ranks
    if any(len(one.turn.pieces) > 1 for one in passes):
        run.warn_once(
            f"manual optimization cannot accumulate, so {trainer.world_size} ranks join the "
            f"batches of {stock_ranks}. They need more memory, and only a loss that is a mean over "
            "samples stays the same"
        )
    elif any(piece.share < 1 for one in passes for piece in one.turn.pieces):
        run.warn_once(
            f"{trainer.world_size} ranks cannot share the batches of {stock_ranks} as they are, so "
            "these are cut and weighted by samples. A loss that is a mean over samples stays the "
            "same. One over tokens of unequal samples, or that compares samples, changes a little"
        )


def _on_device(trainer: pl.Trainer, batch: Any) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)


def _start_batch(trainer: pl.Trainer, batch: Any, batch_idx: int) -> Any:
    call._call_callback_hooks(trainer, "on_train_batch_start", batch, batch_idx)
    response = call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, batch_idx)
    call._call_strategy_hook(trainer, "on_train_batch_start", batch, batch_idx)
    return response


def _stamp(batch: Any) -> list[object]:
    """It changes if the batch is edited."""
    leaves = pytree.tree_leaves(batch, lambda value: isinstance(value, Mapping))
    stamps: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Mapping):
            stamps += _stamp(list(leaf.values()))
        else:
            stamps.append(_attributes.stamp(leaf))
    return stamps


def _joined(batches: list[Any]) -> Any:
    """One batch with the samples of all, for the hooks. If they do not fit together, the first."""
    if len(batches) <= 1:
        return batches[0] if batches else None
    try:
        return _concatenated(batches)
    except (TypeError, ValueError, KeyError, RuntimeError):
        return batches[0]


def _concatenated(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(values) if first.ndim else first
    if type(first) is dict:
        return {key: _concatenated([value[key] for value in values]) for key in first}
    if not isinstance(first, list | tuple):
        raise TypeError(type(first))
    if all(isinstance(item, str | int | float) for item in first):
        return type(first)(item for value in values for item in value)
    fields = [_concatenated(list(field)) for field in zip(*values, strict=True)]
    return getattr(first, "_make", type(first))(fields)


def _joined_outputs(outputs: list[dict[str, Any]], passes: list[Pass]) -> dict[str, Any]:
    """Scalars are averaged."""
    real = [pair for pair in zip(outputs, passes, strict=True) if not pair[1].turn.filler]
    if len(real) <= 1:
        return real[0][0] if real else outputs[0]
    shares = [one.turn.pieces[0].share for _, one in real]
    joined: dict[str, Any] = {}
    for key, first in real[0][0].items():
        values: list[Any] = [output.get(key) for output, _ in real]
        if all(torch.is_tensor(v) and v.ndim == 0 and v.is_floating_point() for v in values):
            joined[key] = sum(v * s for v, s in zip(values, shares, strict=True)) / sum(shares)
        else:
            joined[key] = first if first is None else _joined(values)
    return joined
