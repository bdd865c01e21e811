"""A torchtitan recipe on real text. In a job, the only change is the call of `elastic`."""

import argparse
import dataclasses
import os
import sys
import zlib

import torchtitan_cpu  # noqa: F401

# isort: split
import torch
import torchtitan.train
from torchtitan.components import data, optim
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.validator import Validator
from torchtitan.config import DebugConfig, TrainingConfig, override
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import llama3
from torchtitan.observability.logging import init_logger
from torchtitan.observability.metrics import BaseLogger, MetricsProcessor
from torchtitan.trainer import Trainer

from tests.frameworks import probe

if IN_JOB := "PTC_JOB" in os.environ:
    from ptc.integrations import torchtitan as adapter

parser = argparse.ArgumentParser()
parser.add_argument("assets")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--micro-batches", type=int)
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--moe", action="store_true")
parser.add_argument("--replicas", type=int, default=1)
parser.add_argument("--data", choices=["indexed", "streamed", "finite", "stateless"])
parser.add_argument("--validation-steps", type=int)
parser.add_argument("--checkpoints", action="store_true")
parser.add_argument("--initial")
parser.add_argument("--model-only", action="store_true")
parser.add_argument("--entry", choices=["module", "import", "plain"], default="module")
arguments = parser.parse_args()


class StatelessLoader(data.GrainDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(data.GrainDataLoader.Config):
        pass

    def state_dict(self):
        return {}


def loader(name, kind=None):
    path = f"{arguments.assets}/{name}.jsonl"
    source = data.IndexedJsonlSource.Config(patterns=(path,))
    packing = data.ConcatThenSplitPackingConfig
    if kind == "streamed":
        files = {"data_files": path, "cache_dir": str(probe.folder() / "cache")}
        source = data.HuggingFaceStreamingSource.Config(
            path="json", split="train", load_dataset_kwargs=files
        )
        packing = data.FirstFitPackingConfig
    documents = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    return data.GrainDataLoader.Config(
        dataset=packing(dataset=documents), repeat=kind != "finite", streaming_shuffle_buffer_size=8
    )


def recipe(trainer_class):
    parallelism = ParallelismConfig(
        tensor_parallel_degree=arguments.tp,
        pipeline_parallel_degree=arguments.pp,
        num_pp_microbatches=3 if arguments.pp > 1 else 1,
        data_parallel_replicate_degree=arguments.replicas,
    )
    family = llama3
    if arguments.moe:
        from torchtitan.models import deepseek_v3 as family
    model = family.build_model_config(
        "debugmodel", seq_len=16, attn_backend="flex", parallelism=parallelism
    )
    model.layers = model.layers[:2]
    loss = CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
    config = trainer_class.Config(
        model=model,
        parallelism=parallelism,
        hf_assets_path=arguments.assets,
        dump_folder=str(probe.folder()),
        dataloader=loader("short" if arguments.data == "finite" else "train", arguments.data),
        loss=ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=2),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=8e-4)]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            steps=arguments.steps,
            max_context_length=16,
            num_tokens_per_microbatch_per_dp_rank=arguments.tokens,
            num_tokens_per_train_step=arguments.tokens * (arguments.micro_batches or 0) or -1,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0),
    )
    if arguments.validation_steps:
        config.validator = Validator.Config(
            freq=3, steps=arguments.validation_steps, dataloader=loader("short")
        )
    if arguments.checkpoints:
        config.optim.ema = optim.EMA.Config(decays=[0.5])
        config.checkpointer = CheckpointManager.Config(
            interval=6,
            last_save_model_only=False,
            initial_load_path=arguments.initial,
            initial_load_model_only=arguments.model_only,
        )
    return config


class Recorder(BaseLogger):
    def __init__(self, engine):
        self.engine = engine

    def log(self, metrics, step):
        names = {
            "loss_metrics/global_avg_loss": "loss",
            "loss_metrics/global_max_loss": "max_loss",
            "validation_metrics/loss": "validation",
            "grad_norm": "grad_norm",
            "lr/AdamW": "lr",
            "n_tokens_seen": "tokens",
        }
        if self.engine.pp_has_last_stage:
            probe.record(
                step, **{new: metrics[old] for old, new in names.items() if old in metrics}
            )
        if "grad_norm" in metrics:
            probe.gate(step)


def record_samples(engine):
    """A micro-batch is known by the checksum of its tokens. Padding alone does not count."""
    meshes = [engine.parallelism_context.get_optional_mesh(axis) for axis in ("tp", "pp")]
    forward_backward = engine.forward_backward

    def recording(*, microbatch_groups, **counts):
        batches = [b for group in microbatch_groups for b in group if b.loss_token_counts]
        ids = [zlib.crc32(batch.input.numpy().tobytes()) for batch in batches]
        probe.record(engine.num_completed_steps + 1, ids=ids)
        return forward_backward(microbatch_groups=microbatch_groups, **counts)

    if all(mesh is None or mesh.get_local_rank() == 0 for mesh in meshes):
        engine.forward_backward = recording


def recording(base):
    class Recording(base):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(base.Config):
            pass

        def __init__(self, config):
            super().__init__(config)
            self.metrics_processor.logger = Recorder(self.engine)
            record_samples(self.engine)

    return Recording


@override(target=data.GrainDataLoader.Config, fqns=["dataloader"])
def reseed(config):
    kind = StatelessLoader if arguments.data == "stateless" else data.GrainDataLoader
    return kind.Config(dataset=config.dataset, repeat=config.repeat, seed=7)


def job_recipe():
    config = recipe(recording(Trainer))
    return adapter.elastic(config) if IN_JOB else config


if arguments.entry == "module":
    sys.argv[1:] = ["--module=__main__", "--config=job_recipe", "--override=__main__.reseed"]
    torchtitan.train.main()
elif arguments.entry == "plain":
    Trainer(job_recipe())
else:
    init_logger()
    trainer_class = recording(adapter.Trainer if IN_JOB else Trainer)
    trainer = trainer_class(recipe(trainer_class))
    try:
        trainer.train()
    finally:
        trainer.close()
    torch.distributed.destroy_process_group()
