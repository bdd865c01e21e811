"""Describes a tree's tensor so that a restore can make one like it, on whatever mesh it has."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ptc._errors import Error
from ptc.torch import _internals, _subclasses, _values
from ptc.torch._index import Index
from ptc.torch._outlines import Node


def describe(name: str, tensor: torch.Tensor, like: list[str] | None, index: Index) -> Node:
    """`like` names the parameter that the tensor goes with, as far as its key tells."""
    if _internals.lists_boxes(_internals.local_tensor(tensor)):
        return {}  # Only the fresh one can say how it is cut.
    node: Node = {"dtype": tensor.dtype, "device": tensor.device.type}
    if isinstance(tensor, nn.Parameter):
        node["parameter"] = True
    if tensor.requires_grad and tensor.is_leaf:
        node["trained"] = True
    local = _internals.local_tensor(tensor)
    if not _subclasses.is_plain(local) and not _subclasses.is_packed(local):
        node["thin"] = _subclasses.recipe(name, local)
    if like and laid_out_alike(tensor, index.objects.get(like[0])):
        node["like"] = like
    if isinstance(tensor, DTensor):
        if "like" not in node:
            found = (p for p in index.parameters() if laid_out_alike(tensor, p))
            if (parameter := next(found, None)) is not None:
                node["like"] = index.names(parameter)
        mesh = tensor.device_mesh
        dims = [getattr(placement, "dim", None) for placement in tensor.placements]
        node["cuts"] = mesh.mesh_dim_names, dims
    return node


def laid_out_alike(tensor: torch.Tensor, other: object) -> bool:
    if not isinstance(other, torch.Tensor) or nn.parameter.is_lazy(other):
        return False
    if (tensor.shape, tensor.device.type) != (other.shape, other.device.type):
        return False
    if isinstance(tensor, DTensor) and isinstance(other, DTensor):
        return (tensor.device_mesh, tensor.placements) == (other.device_mesh, other.placements)
    return not isinstance(tensor, DTensor) and not isinstance(other, DTensor)


def allocate(
    node: Node, shape: Sequence[int], dtype: torch.dtype, fresh: object, index: Index
) -> torch.Tensor:
    """A plain tensor or a DTensor of plain shards. `fresh` is what the state has in its place."""
    models = (index.objects.get(name) for name in node.get("like", ()))
    model = next((m for m in models if m is not None and list(m.shape) == list(shape)), None)
    if model is not None:
        local = _internals.local_tensor(model)
        return wrap(torch.empty(local.shape, dtype=dtype, device=local.device), model)
    if isinstance(fresh, DTensor) and fresh.ndim == len(shape):
        mesh, placements = fresh.device_mesh, list(fresh.placements)
    elif "cuts" in node:
        axes, dims = node["cuts"]
        mesh = _find_mesh(node, axes, len(dims), index)
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    else:
        if "device" in node:
            device = _values.device_for(node["device"])
        else:
            device = fresh.device if isinstance(fresh, torch.Tensor) else torch.device("cpu")
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return torch.distributed.tensor.empty(
        tuple(shape), dtype=dtype, device_mesh=mesh, placements=placements
    )


def wrap(local: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """`local` as this rank's shard of a tensor that is laid out like `model`."""
    if not isinstance(model, DTensor):
        return local
    sharded = DTensor.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
    # That call moves a shard to the mesh's device, though FSDP2 may keep it on the CPU.
    return sharded if sharded.device == local.device else sharded.to(local.device)


def dress(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    """Gives a new, filled tensor the class that the saved one had."""
    if "thin" in node:
        tensor = wrap(_subclasses.rewrap(node["thin"], _internals.local_tensor(tensor)), tensor)
    if node.get("parameter"):
        return nn.Parameter(tensor, node.get("trained", False))
    return tensor.requires_grad_() if node.get("trained") else tensor


def _find_mesh(node: Node, axes: tuple[str, ...] | None, ndim: int, index: Index) -> DeviceMesh:
    for mesh in _meshes(index):
        if (mesh.mesh_dim_names, mesh.ndim) == (axes, ndim):
            return mesh
        if axes and set(axes) <= set(mesh.mesh_dim_names or ()):
            return mesh[axes]
    if ndim == 1 and not index.pipelined and dist.is_initialized():
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, node["device"], mesh_dim_names=axes)
    raise Error(
        f"{node['name']!r} was a DTensor on a mesh with the axes {axes}, which nothing in the "
        "state has. Before the restore, put a DTensor of any size on that mesh in its place"
    )


def _meshes(index: Index) -> Iterator[DeviceMesh]:
    used = {id(p.device_mesh): p.device_mesh for p in index.parameters() if isinstance(p, DTensor)}
    yield from used.values()
    yield from map(_internals.root_mesh, used.values())
    if index.mesh is not None:
        yield index.mesh


def can_become(fresh: torch.Tensor, made: torch.Tensor, node: Node) -> bool:
    plain = type(fresh) is type(made) is torch.Tensor and "thin" not in node
    return plain and fresh.layout == made.layout and not fresh.requires_grad


def become(fresh: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """Gives `fresh` the shape and memory of `saved` if it can, as the script may hold on to it."""
    if type(saved) is not torch.Tensor or saved.device.type != fresh.device.type:
        return saved
    fresh.data = saved
    return fresh
