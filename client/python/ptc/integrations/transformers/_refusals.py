"""Refuses, before the first step, the scripts that could not go on as their unchanged run does."""

from typing import Any

from torch.utils import data

from ptc._errors import Error
from ptc.integrations.transformers import _internals
from ptc.integrations.transformers._layout import Layout
from ptc.torch._session import Session


def check(trainer: Any, session: Session) -> None:
    args, name = trainer.args, type(trainer).__name__
    if args.auto_find_batch_size:
        raise Error(
            "auto_find_batch_size changes the global batch, which a job keeps constant. Turn it "
            "off, and set per_device_train_batch_size to what fits"
        )
    if trainer.hp_search_backend is not None:
        raise Error("a job has one training run, so give each trial of the search its own job")
    if args.fsdp and (args.fsdp_config.get("xla") or int(args.fsdp_config.get("version", 2)) == 1):
        raise Error("FSDP1's flat parameters cannot be cut anew. Set fsdp_config={'version': 2}")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise Error("FSDP1's flat parameters cannot be cut anew. Set FSDP_VERSION=2")
    sizes = trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()
    if max(sizes) > 1 or session.job.data_size != session.ranks.size:
        raise Error(
            "ptc's Trainer takes data parallelism only: DDP, FSDP2 or DeepSpeed's ZeRO. Turn off "
            "tensor, context and sequence parallelism, and give the job a mesh such as dp=8"
        )
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise Error(
            "a model with a distributed_config is bound to one number of ranks. Load it without, "
            "and pass fsdp=True to TrainingArguments"
        )
    if any(word in str(args.optim).lower() for word in ("lomo", "layerwise")):
        raise Error(
            f"optim={args.optim.value!r} updates weights in every backward pass, and the number of "
            "those changes with the ranks. Choose an optimizer that updates once in a step"
        )
    if trainer.is_deepspeed_enabled and args.load_best_model_at_end:
        raise Error(
            "DeepSpeed cannot load the best checkpoint if another number of ranks wrote it. Turn "
            "load_best_model_at_end off, and open trainer.state.best_model_checkpoint afterwards"
        )
    if replaced := _internals.replaced_loop_methods(trainer):
        raise Error(
            f"{name} replaces {', '.join(replaced)}, so ptc cannot tell which samples make a "
            "step. Put that logic into the dataset, the collator, compute_loss or training_step"
        )
    if _internals.shares_samples_between_ranks(trainer):
        raise Error(
            f"{name} shares samples between ranks or steps, so its training depends on the number "
            "of ranks. Run it outside a job, or write its loop with ptc.torch.Training"
        )


def check_trained(trainer: Any, session: Session) -> None:
    if not session.restored:
        raise Error(
            f"{type(trainer).__name__}.train has a loop of its own, so the job has saved nothing. "
            "Call super().train there, or write the loop with ptc.integrations.accelerate"
        )


def check_loader(trainer: Any, loader: Any, prepared: bool, layout: Layout) -> None:
    """`loader` is what `get_train_dataloader` made, and `prepared` whether Accelerate saw it."""
    method = f"{type(trainer).__name__}.get_train_dataloader"
    remedy = "Return self.accelerator.prepare(DataLoader(...)), with a sampler of the whole dataset"
    if not isinstance(loader, data.DataLoader) or type(loader).__iter__ != data.DataLoader.__iter__:
        raise Error(f"{method} returns a {type(loader).__name__}, not a DataLoader. {remedy}")
    if not prepared and layout.ranks > 1:
        raise Error(f"{method} gives each rank a loader of its own. {remedy}")
    if loader.batch_sampler is None or isinstance(loader.sampler, data.BatchSampler):
        raise Error(
            f"the dataset of {method} makes its own batches. Let it give single samples, and pass "
            "batch_size or batch_sampler to the DataLoader"
        )
    for sampler in loader.sampler, loader.batch_sampler:
        if hasattr(sampler, "rank"):
            raise Error(
                f"{type(sampler).__name__} chooses samples by rank. Use a sampler of the whole "
                "dataset, such as train_sampling_strategy='random' or 'group_by_length'"
            )
    if loader.batch_size not in (None, layout.device_batch):
        raise Error(
            f"{method} makes batches of {loader.batch_size}, but per_device_train_batch_size is "
            f"{layout.device_batch}. Make the two equal"
        )
    if layout.ranks > 1 and not (trainer.accelerator.even_batches or loader.drop_last):
        raise Error(
            "with even_batches=False the ranks' epochs may have unequal lengths. Leave it on, or "
            "set dataloader_drop_last=True"
        )
