"""Trains a Megatron Core GPT for the overhead benchmark: `megatron_steps.py stock|ptc STEPS`."""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist

sys.path.insert(0, "client/examples/frameworks")
import megatron_on_cpu  # noqa: F401
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from tests.bench.adapters import clock

MODE, STEPS = sys.argv[1], int(sys.argv[2])
GLOBAL_BATCH, MICRO_BATCH, LENGTH, VOCABULARY = 8 * clock.SCALE, 4 * clock.SCALE, 64, 512
dataset = (torch.arange(STEPS * GLOBAL_BATCH)[:, None] + torch.arange(LENGTH + 1)) % VOCABULARY


def forward_step(micro_batches, model):
    tokens = next(micro_batches)
    positions = torch.arange(LENGTH).expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {})


def stock_schedules():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = torch.arange(len(dataset)).view(-1, MICRO_BATCH)[rank::ranks].tolist()
    schedule = functools.partial(
        get_forward_backward_func(),
        data_iterator=iter(torch.utils.data.DataLoader(dataset, batch_sampler=own)),
        num_microbatches=GLOBAL_BATCH // MICRO_BATCH // ranks,
        micro_batch_size=MICRO_BATCH,
    )
    return [schedule] * STEPS


with contextlib.ExitStack() as stack:
    if MODE == "ptc":
        from ptc.integrations.megatron import Training

        training = stack.enter_context(Training())
        training.initialize_model_parallel()
    else:
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])
    if MODE == "ptc":
        training.restore(model, optimizer)
        sizes = {"global_batch_size": GLOBAL_BATCH, "micro_batch_size": MICRO_BATCH}
        schedules = (batch.forward_backward for batch in training.batches(dataset, **sizes))
    else:
        schedules = stock_schedules()
    for number, forward_backward in enumerate(schedules, 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        forward_backward(forward_step_func=forward_step, model=model, seq_length=LENGTH)
        optimizer.step()
        clock.tick(number)
        if MODE == "ptc":
            training.end_step()
