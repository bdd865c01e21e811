"""Trains a small GPT with Megatron Core and its distributed optimizer, on any tp, pp and dp.

ptcctl job create demo --mesh tp=2 --devices n0:0-1
ptcctl run demo -- python megatron_train.py
ptcctl rescale demo --mesh pp=2,dp=2 --devices n0:0-3
"""

import sys
from collections.abc import Iterator
from typing import Any

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

from ptc.integrations.megatron import Training

VOCABULARY, LENGTH = 48, 16
SAMPLES = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
# Each sample counts upwards from its number.
dataset = (torch.arange(SAMPLES)[:, None] + torch.arange(LENGTH + 1)) % VOCABULARY


def forward_step(micro_batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    tokens = next(micro_batches).cuda()
    positions = torch.arange(LENGTH).expand(len(tokens), -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool().cuda()
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


with Training() as training:
    training.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=24,
        num_attention_heads=6,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        **training.parallel_sizes,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp, gpt.to(training.device))
    settings = OptimizerConfig(lr=1e-2, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, [model])
    training.restore(model, optimizer)
    prints = parallel_state.get_data_parallel_rank() == 0
    prints &= parallel_state.get_tensor_model_parallel_rank() == 0

    for batch in training.batches(dataset, global_batch_size=8, micro_batch_size=2, shuffle=True):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = batch.forward_backward(
            forward_step_func=forward_step, model=model, seq_length=LENGTH
        )
        optimizer.step()
        if reports and training.step % 10 == 0 and prints:
            print(f"step {training.step}: loss {reports[0]['loss']:.4f}", flush=True)
        training.end_step()
