"""All that this package uses of PyTorch beyond its public interface."""

import torch


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that never called `Optimizer.__init__` has nowhere to keep them."""
    return "_optimizer_step_post_hooks" in vars(optimizer)
