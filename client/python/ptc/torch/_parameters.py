"""Names the tensors that an optimizer updates, so that any pipeline stage finds their state."""

import torch
from torch.distributed.tensor import DTensor

from ptc._errors import Error
from ptc.torch._index import Index, identity


def of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def private_prefix(key: str) -> str:
    """Of the names of the tensors that nothing in the state holds but the optimizer `key`."""
    return f"{key}.params."


def names(key: str, optimizer: torch.optim.Optimizer, index: Index) -> dict[int, list[str]]:
    """All names of each, by its id: in a module, or else in a tree, or else under the optimizer."""
    parameters = of(optimizer)
    found = {id(p): index.names(p) or index.tree_names.get(identity(p), []) for p in parameters}
    if private := [p for p in parameters if not found[id(p)]]:
        _refuse_stale(key, private, index)
        likes = index.followed(key, private) or [[str(at)] for at in range(len(private))]
        for parameter, like in zip(private, likes, strict=True):
            found[id(parameter)] = [private_prefix(key) + name for name in like]
    return found


def _refuse_stale(key: str, private: list[torch.Tensor], index: Index) -> None:
    """Sharding replaces a module's parameters, and an older optimizer then trains nothing."""
    sharded = (p for p in index.parameters() if isinstance(p, DTensor))
    untrained = {p.shape for p in sharded if p.requires_grad and not index.is_trained(p)}
    for parameter in private:
        stale = type(parameter) is torch.nn.Parameter and not torch.nn.parameter.is_lazy(parameter)
        if stale and parameter.shape in untrained:
            raise Error(
                f"{key!r} has a parameter of shape {list(parameter.shape)} that belongs to no "
                "module of the state. Make the optimizer after the model has been sharded"
            )
