"""Keeps a Megatron Core loop's state and global batch while TP, PP and DP change.

with Training() as training:
    training.initialize_model_parallel()
    model, optimizer, scheduler = build(TransformerConfig(..., **training.parallel_sizes))
    training.restore(model, optimizer, scheduler)
    for batch in training.batches(dataset, global_batch_size=32, micro_batch_size=2):
        batch.forward_backward(forward_step_func=forward_step, model=model, seq_length=1024)
        optimizer.step()
        training.end_step()
"""

from ptc.integrations.megatron._data import Batch
from ptc.integrations.megatron._training import Training

__all__ = ["Batch", "Training"]
