"""All that this package uses of PyTorch beyond its public interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Placement, Shard, _StridedShard


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that never called `Optimizer.__init__` has nowhere to keep them."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def overlaps_with_ddp(zero_optimizer: object) -> bool:
    return bool(getattr(zero_optimizer, "_overlap_with_ddp", False))


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Whether a load into `module` runs code of its own, which may add parameters."""
    kind = type(module)
    own_methods = (
        kind.load_state_dict is not nn.Module.load_state_dict
        or kind._load_from_state_dict is not nn.Module._load_from_state_dict
    )
    builtin = kind.__module__.startswith("torch.")
    return not builtin and (own_methods or bool(module._load_state_dict_pre_hooks))


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard itself; `to_local` gives a view, which not every subclass can make."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def lists_boxes(tensor: torch.Tensor) -> bool:
    """Whether it is a ShardedTensor, or tells DCP of its boxes as LocalShardsWrapper does."""
    if type(tensor) is torch.Tensor or isinstance(tensor, DTensor):
        return False
    return isinstance(tensor, ShardedTensor) or hasattr(type(tensor), "__create_chunk_list__")


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) or lists_boxes(tensor)


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that `mesh` is a slice of, or itself."""
    return mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else mesh


def has_no_storage(kind: type) -> bool:
    """Whether a subclass of Tensor is a wrapper, which keeps its data in other tensors."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def new_wrapper(
    kind: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """An instance of a wrapper subclass, with no attributes yet."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """A plain view of a subclass that has storage of its own."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(torch.Tensor)


def quantized(integers: torch.Tensor, scale: Any, zero: Any, axis: int | None) -> torch.Tensor:
    """The inverse of `Tensor.int_repr`. With an `axis`, it is quantized by channel."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero, axis)


def listed_boxes(name: str, tensor: Any) -> list[tuple[torch.Tensor, torch.Size]]:
    """This rank's shards of a tensor that `lists_boxes`, each with its offset."""
    if isinstance(tensor, ShardedTensor):
        shards = tensor.local_shards()
        return [(each.tensor.detach(), torch.Size(each.metadata.shard_offsets)) for each in shards]
    offsets = [torch.Size(chunk.offsets) for chunk in tensor.__create_chunk_list__()]
    return [
        (tensor.__get_tensor_shard__(MetadataIndex(name, offset, index)).detach(), offset)
        for index, offset in enumerate(offsets)
    ]


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def split_factor(placement: Placement) -> int | None:
    """Into how many sections a strided shard cuts its dimension first. None for any other."""
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else None
