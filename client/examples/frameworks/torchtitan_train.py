"""torchtitan's debug Llama, trained on Python's language reference, one token for each byte.

    ptcctl job create titan --mesh dp=2 --devices n0:0-1
    ptcctl run titan -- python torchtitan_train.py
    ptcctl rescale titan --mesh tp=2 --devices n0:0-1

`elastic` is the only line that concerns ptc. The script also runs under torchrun.
"""

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

if not torch.cuda.is_available():
    import torchtitan_cpu  # noqa: F401

from torchtitan.components import data, optim
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.logging import init_logger
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

from ptc.integrations.torchtitan import elastic

TOKENS = 64  # Of a micro-batch.


def write_assets(folder: Path) -> None:
    """A corpus and a tokenizer, so that nothing is downloaded."""
    paragraphs = (text for topic in topics.values() for text in topic.split("\n\n"))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": p}) + "\n" for p in paragraphs))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def recipe(assets: Path, steps: int, output: str) -> Any:
    parallelism = ParallelismConfig()
    model = build_model_config(
        "debugmodel", seq_len=TOKENS, attn_backend="flex", parallelism=parallelism
    )
    model.layers = model.layers[:2]
    documents = data.SingleDatasetConfig(
        source=data.IndexedJsonlSource.Config(patterns=(str(assets / "text.jsonl"),)),
        processor=TextProcessor.Config(),
        post_filters=(lambda document: document is not None,),
    )
    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        hf_assets_path=str(assets),
        dump_folder=output,
        dataloader=data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=documents)
        ),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=1e-3)]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
        ),
        training=TrainingConfig(
            steps=steps,
            max_context_length=TOKENS,
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=6 * TOKENS,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        metrics=MetricsProcessor.Config(log_freq=1, disable_color_printing=True),
        debug=DebugConfig(seed=0),
    )
    return elastic(config)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small Llama with torchtitan.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="outputs")
    arguments = parser.parse_args()
    init_logger()
    with tempfile.TemporaryDirectory() as assets:
        write_assets(Path(assets))
        trainer = recipe(Path(assets), arguments.steps, arguments.output).build()
        trainer.train()
        trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
