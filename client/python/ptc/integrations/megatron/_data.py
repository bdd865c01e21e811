"""Deals each global batch to the data ranks, in the micro-batches that Megatron's sampler makes.

A micro-batch is a run of consecutive samples, and the ranks take them in turn. It stays whole on
every mesh, so its loss is the same whatever the loss function. All ranks must make equally many
passes, so one that is short repeats a micro-batch as a filler, whose loss counts for nothing.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from torch.utils import data

from ptc._errors import Error
from ptc._sample_order import SampleOrder
from ptc.integrations.megatron import _internals
from ptc.torch import _random
from ptc.torch._fetcher import Fetcher, Request, unchanged


class Batch:
    """This data rank's part of one step's global batch. `Training.batches` makes it.

    Attributes:
        micro_batches: This rank's, collated, without fillers. There may be none.
        micro_batch_size: The samples in each.
        global_batch_size: The samples of all ranks, by which a scheduler steps.
        global_num_microbatches: The micro-batches of all ranks.
    """

    def __init__(self, loaded: list[Any], own: int, total: int, micro_batch_size: int) -> None:
        self.micro_batches = loaded[:own]
        self.micro_batch_size = micro_batch_size
        self.global_batch_size = total * micro_batch_size
        self.global_num_microbatches = total
        self._filler = loaded[-1]

    def forward_backward(
        self, *, forward_step_func: Callable[..., Any], model: Any, **options: Any
    ) -> list[Any]:
        """Runs Megatron's schedule for the mesh, and returns what that does, without the fillers'.

        It takes the schedule's arguments, other than `data_iterator`, `num_microbatches` and
        `micro_batch_size`. The gradient is the global batch's on any number of ranks.
        """
        chunks = model if isinstance(model, list) else [model]
        config = get_model_config(chunks[0])
        ranks = parallel_state.get_data_parallel_world_size()
        passes = -(-self.global_num_microbatches // ranks)
        if len(chunks) > 1:
            passes = _whole_rounds(passes, config)
        has_fillers = passes * ranks != self.global_num_microbatches
        if has_fillers and (options_in_way := _internals.hidden_losses(config)):
            raise Error(
                f"with {options_in_way[0]}, the model has losses that a filler would add to, "
                f"so the {self.global_num_microbatches} micro-batches of a step must come out "
                f"even, but {ranks} data ranks make {passes} passes each. Rescale to a dp that "
                "divides them, or lower micro_batch_size"
            )
        # The schedule averages over passes and ranks, unless it divides by the tokens.
        per_token = config.calculate_per_token_loss
        scale = 1.0 if per_token else passes * ranks / self.global_num_microbatches
        forward_step_func = _weighted(
            forward_step_func, [scale] * len(self.micro_batches), per_token
        )

        def iterator() -> Iterator[Any]:
            fillers = [self._filler] * (passes - len(self.micro_batches))
            # Copies, since a forward step may change the dict that it is given.
            return (copy.copy(batch) for batch in self.micro_batches + fillers)

        results = get_forward_backward_func()(
            forward_step_func=forward_step_func,
            data_iterator=[iterator() for _ in chunks] if len(chunks) > 1 else iterator(),
            model=model,
            num_microbatches=passes,
            micro_batch_size=self.micro_batch_size,
            **options,
        )
        return list(results[: len(self.micro_batches)])


def _whole_rounds(passes: int, config: Any) -> int:
    """The interleaved schedule takes no round with fewer micro-batches than stages."""
    stages: int = config.pipeline_model_parallel_size
    if stages == 2 and config.batch_p2p_comm:
        # A script that is right for more stages would train wrongly after such a rescale.
        raise Error(
            "with pp=2, Megatron's interleaved schedule mixes up activations and gradients if it "
            "batches its messages; set batch_p2p_comm=False, or rescale to another pp"
        )
    size: int = config.microbatch_group_size_per_vp_stage or stages
    rest = max(passes, size) % size
    return max(passes, size) + (stages - rest if 0 < rest < stages else 0)


def _weighted(
    forward_step: Callable[..., Any], weights: list[float], per_token: bool
) -> Callable[..., Any]:
    """Scales each micro-batch's loss. Passes beyond those of `weights` are fillers.

    A weight of 1 makes a copy too: the schedule divides the loss in place, by a number that depends
    on the mesh, and a report may hold the same tensor.
    """
    of_chunk: dict[int, Iterator[float]] = collections.defaultdict(lambda: iter(weights))

    def weighted_step(data_iterator: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        output, loss_function = forward_step(data_iterator, model, *arguments, **options)
        weight = next(of_chunk[id(model)], 0.0)

        def weighted_loss(output: Any, **options: Any) -> Any:
            results = loss_function(output, **options)
            if options.get("non_loss_data"):
                return results
            loss, *tokens, report = results
            if per_token and not tokens:
                raise Error(
                    "with calculate_per_token_loss, the loss function must return (loss, tokens, "
                    "report), or the gradient grows with dp. Return the count, or turn that off"
                )
            return loss * weight, *(count * (weight > 0) for count in tokens), report

        return output, None if loss_function is None else weighted_loss

    return weighted_step


def batches(
    dataset: Any, order: SampleOrder, step: int, micro_batch_size: int, options: dict[str, Any]
) -> Iterator[Batch]:
    """From `step` on. `options` are those of the DataLoader."""
    rank = parallel_state.get_data_parallel_rank()
    ranks = parallel_state.get_data_parallel_world_size()
    # The loader runs ahead of the loop, and leaves each step's counts here.
    counts: collections.deque[tuple[int, int]] = collections.deque()

    def sampler() -> Iterator[Request]:
        for at in range(step, order.steps.stop):
            samples = order.batch(at)
            starts = range(0, len(samples), micro_batch_size)
            counts.append((len(starts[rank::ranks]), len(starts)))
            for start in starts[rank::ranks] or starts[-1:]:
                rows = range(start, start + micro_batch_size)
                yield Request((samples[r] for r in rows), [(order.seed, at, r) for r in rows])

    # By default it would draw from the global generator, once more in each generation.
    seed = _random.seed_of((order.seed, step, rank))
    options.setdefault("generator", torch.Generator().manual_seed(seed))
    fetcher = Fetcher(dataset, options.pop("collate_fn", None) or data.default_collate)
    loader = iter(
        data.DataLoader(fetcher, batch_sampler=sampler(), collate_fn=unchanged, **options)
    )
    for first in loader:
        own, total = counts.popleft()
        loaded = [first, *itertools.islice(loader, max(own - 1, 0))]
        yield Batch(loaded, own, total, micro_batch_size)
