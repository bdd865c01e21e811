"""A GPT with SwiGLU, tied embeddings and a masked loss. The arguments name further features.

Outside a job it is plain Megatron Core, with data parallelism and the sequential sampler's order.
"""

import functools
import os
import sys

import torch
import torch.distributed as dist

sys.path.insert(0, "client/examples/frameworks")
import megatron_on_cpu  # noqa: F401
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module, param_is_not_shared

from tests.frameworks import probe

FEATURES = set(sys.argv[1:])
STEPS, GLOBAL_BATCH, MICRO_BATCH, LENGTH, VOCABULARY = 8, 8, 2, 12, 72
DTYPE = torch.bfloat16 if "bf16" in FEATURES else torch.float16 if "fp16" in FEATURES else None
PRECISION = {"bf16": "bf16" in FEATURES, "fp16": "fp16" in FEATURES}
dataset = torch.tensor([probe.tokens(n, LENGTH + 1) for n in range(STEPS * GLOBAL_BATCH)])


def build(sizes):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    dropout = 0.2 if "dropout" in FEATURES else 0
    experts = {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather"}
    config = TransformerConfig(
        num_layers=4 if "virtual" in FEATURES else 3,
        hidden_size=24,
        num_attention_heads=6,
        ffn_hidden_size=42,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear="experts" not in FEATURES,
        hidden_dropout=dropout,
        attention_dropout=dropout,
        use_cpu_initialization=True,
        params_dtype=DTYPE or torch.float32,
        pipeline_dtype=DTYPE or torch.float32,
        batch_p2p_comm="unbatched" not in FEATURES,
        calculate_per_token_loss="per_token" in FEATURES,
        finalize_model_grads_func=finalize_model_grads,
        **PRECISION | sizes | (experts if "experts" in FEATURES else {}),
    )
    # Megatron pads the vocabulary to a multiple of tp times a constant.
    multiple = 16 * config.tensor_model_parallel_size if "padded" in FEATURES else 1
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer="distributed" in FEATURES,
        overlap_grad_reduce="overlap" in FEATURES,
        overlap_param_gather="overlap" in FEATURES,
        grad_reduce_in_fp32=True,
        bucket_size=3000,
    )
    chunks, virtual = [], config.virtual_pipeline_model_parallel_size
    for stage in range(virtual) if virtual else [None]:
        torch.manual_seed(0)
        place = {"ignore_virtual": False, "vp_stage": stage}
        gpt = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
            -(-VOCABULARY // multiple) * multiple,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=True,
            vp_stage=stage,
        )
        if "frozen" in FEATURES:
            for layer in gpt.decoder.layers:
                layer.mlp.requires_grad_(layer.layer_number != 2)
        wrapped = Float16Module(config, gpt) if DTYPE else gpt
        chunks.append(DistributedDataParallel(config, ddp, wrapped))
    if "overlap" in FEATURES:
        config.no_sync_func = chunks[0].no_sync

    settings = OptimizerConfig(
        lr=1e-2,
        min_lr=1e-4,
        adam_eps=1e-4,
        use_distributed_optimizer=ddp.use_distributed_optimizer,
        params_dtype=config.params_dtype,
        initial_loss_scale=4.0,
        loss_scale_window=3,
        **PRECISION,
    )
    if "sgd" in FEATURES:
        optimizer = torch.optim.SGD(chunks[0].parameters(), lr=0.1, momentum=0.9)
    else:
        optimizer = get_megatron_optimizer(settings, chunks)
        config.grad_scale_func = optimizer.scale_loss
    samples = STEPS * GLOBAL_BATCH
    scheduler = OptimizerParamScheduler(
        optimizer, 1e-3, 1e-2, 1e-4, 16, samples, "cosine", 0.0, 0.1, samples, "linear"
    )
    return chunks, optimizer, scheduler


def loss_function(tokens, losses):
    """Micro-batches have different numbers of tokens that count."""
    mask = torch.arange(LENGTH) > tokens[:, :1] % 7
    total = (losses.float() * mask).sum()
    report = {"ids": tokens[:, 0].tolist(), "loss": total.item() / mask.sum().item()}
    return total, mask.sum().int(), report


def forward_step(micro_batches, model):
    tokens = next(micro_batches)
    positions = torch.arange(LENGTH).expand(len(tokens), -1)
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    output = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return output, functools.partial(loss_function, tokens)


def train_step(step, chunks, optimizer, scheduler, forward_backward):
    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    reports = forward_backward(forward_step_func=forward_step, model=chunks, seq_length=LENGTH)
    if "sgd" in FEATURES:
        for parameter in chunks[0].parameters():
            parameter.grad = parameter.main_grad
        optimizer.step()
    else:
        _, norm, _ = optimizer.step()
        probe.record(step, norm=float(norm), scale=optimizer.get_loss_scale().item())
    scheduler.step(GLOBAL_BATCH)

    if parallel_state.get_tensor_model_parallel_rank() > 0:
        reports = []
    loss = torch.tensor(sum(report["loss"] for report in reports) * MICRO_BATCH / GLOBAL_BATCH)
    dist.all_reduce(loss := loss.double())
    ids = [number for report in reports for number in report["ids"]]
    probe.record(step, ids=ids, loss=loss.item(), lr=100 * optimizer.param_groups[0]["lr"])


def embedding_rows(chunks):
    if "padded" not in FEATURES:
        return []
    return chunks[0].module.embedding.word_embeddings.weight[:, 0].tolist()


def master_sums(optimizer):
    """Of the master weights and of each moment, over the whole model."""
    sums = torch.zeros(3, dtype=torch.float64)
    copy = "distributed" not in FEATURES and parallel_state.get_data_parallel_rank() > 0
    for main, state in optimizer.optimizer.state.items() if DTYPE and not copy else []:
        if param_is_not_shared(main) and tensor_parallel.param_is_not_tensor_parallel_duplicate(
            main
        ):
            tensors = main.detach(), state["exp_avg"], state["exp_avg_sq"]
            sums += torch.stack([tensor.double().abs().sum() for tensor in tensors])
    dist.all_reduce(sums)
    return sums.tolist()


def save_weights(model, file):
    """With the keys and the global shapes of Megatron's own checkpoints."""
    from safetensors.torch import save_file

    apply_factories(sharded := model.sharded_state_dict())
    tensors = {}
    for entry in nested_values(sharded):
        if isinstance(entry, ShardedTensor):
            whole = tensors.setdefault(
                entry.key, torch.zeros(entry.global_shape, dtype=entry.dtype)
            )
            shape = (1,) * entry.prepend_axis_num + entry.local_shape
            box = [
                slice(at, at + size) for at, size in zip(entry.global_offset, shape, strict=True)
            ]
            whole[*box] = entry.data.detach()
    save_file(tensors, file)


def checkpoint_state(chunks, optimizer, scheduler, **options):
    model = chunks[0].module.sharded_state_dict()
    moments = optimizer.sharded_state_dict(model, **options)
    return {"model": model, "optimizer": moments, "scheduler": scheduler.state_dict()}


def load_checkpoint(chunks, optimizer, scheduler):
    """Returns its iteration."""
    if not (folder := os.environ.get("LOAD")):
        return 0
    wanted = checkpoint_state(chunks, optimizer, scheduler, is_loading=True)
    state = dist_checkpointing.load(wanted, folder)
    chunks[0].load_state_dict(state["model"], strict=False)
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    return state["iteration"]


def stock():
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    chunks, *rest = build({})
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = iter(dataset.split(MICRO_BATCH)[rank::ranks])
    forward_backward = functools.partial(
        get_forward_backward_func(),
        data_iterator=data,
        num_microbatches=GLOBAL_BATCH // MICRO_BATCH // ranks,
        micro_batch_size=MICRO_BATCH,
    )
    if "WEIGHTS" in os.environ:
        save_weights(chunks[0].module, os.environ["WEIGHTS"])
    for step in range(1, STEPS + 1):
        train_step(step, chunks, *rest, forward_backward)


def elastic():
    from ptc.integrations.megatron import Training

    with Training() as training:
        virtual = 2 if "virtual" in FEATURES else None
        training.initialize_model_parallel(virtual_pipeline_model_parallel_size=virtual)
        chunks, optimizer, scheduler = build(training.parallel_sizes)
        iteration = load_checkpoint(chunks, optimizer, scheduler)
        extra = {"seen": iteration * GLOBAL_BATCH}
        training.restore(chunks, optimizer, scheduler, extra=extra, iteration=iteration)
        assert extra["seen"] == training.step * GLOBAL_BATCH
        probe.record(training.step, restored_rows=embedding_rows(chunks))
        probe.record(training.step, restored_sums=master_sums(optimizer))
        # The first generation's holds.
        size = GLOBAL_BATCH if training.step == iteration else 2 * GLOBAL_BATCH
        for batch in training.batches(
            dataset, global_batch_size=size, micro_batch_size=MICRO_BATCH
        ):
            train_step(training.step + 1, chunks, optimizer, scheduler, batch.forward_backward)
            extra["seen"] += batch.global_batch_size
            probe.record(training.step + 1, rows=embedding_rows(chunks))
            probe.record(training.step + 1, sums=master_sums(optimizer))
            probe.gate(training.step + 1)
            training.end_step()
            if training.step == 3 and "SAVE" in os.environ:
                state = checkpoint_state(chunks, optimizer, scheduler) | {"iteration": 3}
                dist_checkpointing.save(state, os.environ["SAVE"])
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


# Megatron spawns a process to write a checkpoint.
if __name__ == "__main__":
    elastic() if "PTC_JOB" in os.environ else stock()
