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
        # Several optimizers in a list have one key.
        member = f"{index.name_of(optimizer) or key}.".removeprefix(f"{key}.")
        likes = index.followed(key, private) or [[f"{member}{at}"] for at in range(len(private))]
        for parameter, like in zip(private, likes, strict=True):
            found[id(parameter)] = [private_prefix(key) + name for name in like]
    return found


def added_groups(
    key: str, optimizer: torch.optim.Optimizer, first: int, index: Index
) -> list[list[tuple[str, bool]]]:
    """For each group from `first` on, its parameters' names and whether they need gradients."""
    groups = [group["params"] for group in optimizer.param_groups[first:]]
    if not all(index.names(parameter) for group in groups for parameter in group):
        raise Error(
            f"{key!r} has gained a group with a tensor that is in no module of the state, so a "
            "restart could not take it back. Add the group before the restore"
        )
    return [[(index.names(p)[0], p.requires_grad) for p in group] for group in groups]


def add_groups(
    optimizer: torch.optim.Optimizer, groups: list[list[tuple[str, bool]]], index: Index
) -> None:
    """Adds what this rank has of `added_groups`, unless the script has done so."""
    present = set(map(id, of(optimizer)))
    for group in groups:
        found = [(index.objects[name], needed) for name, needed in group if name in index.objects]
        if missing := [p.requires_grad_(needed) for p, needed in found if id(p) not in present]:
            optimizer.add_param_group({"params": missing})
            present.update(map(id, missing))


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
