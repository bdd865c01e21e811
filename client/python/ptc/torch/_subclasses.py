"""Takes subclasses of Tensor apart into plain tensors, and puts them together again.

A *thin* subclass only adds behaviour to one plain tensor, as a float8 training weight does. A
*packed* one has another encoding, such as the codes and scales of an 8-bit moment.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ptc._errors import Error
from ptc.torch import _internals

# How a tensor is made of plain ones: None for a plain one, or else a tuple of its class, shape and
# dtype, the recipes of its inner tensors by attribute, and its other attributes.
Recipe = tuple[type, tuple[int, ...], torch.dtype, list[tuple[str, Any]] | None, Any] | None


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter


def unwrapped(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain tensor that has the elements of a plain or thin one. None for a packed one."""
    if is_plain(tensor) or _internals.lists_boxes(tensor):
        return tensor
    if not _internals.has_no_storage(type(tensor)):
        return _internals.without_subclass(tensor)
    inner = list(_inner(tensor).values())
    if any(isinstance(part, DTensor) for part in inner):
        return None
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):
        return unwrapped(inner[0].detach())
    return None


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """`unwrapped`, for a tensor that is known not to be packed."""
    plain = unwrapped(tensor)
    assert plain is not None
    return plain


def is_packed(tensor: torch.Tensor) -> bool:
    return unwrapped(_internals.local_tensor(tensor)) is None


def recipe(name: str, tensor: torch.Tensor) -> Recipe:
    if is_plain(tensor):
        return None
    kind, shape = type(tensor), tuple(tensor.shape)
    if not _internals.has_no_storage(kind):
        return kind, shape, tensor.dtype, None, dict(vars(tensor))
    inner = _inner(tensor)
    if not inner or any(isinstance(part, DTensor) for part in inner.values()):
        raise Error(
            f"cannot save {name!r}: a {kind.__name__} must keep its data in local tensors among "
            "its attributes. Put a plain tensor or a DTensor in the state instead"
        )
    if hasattr(tensor, "__tensor_flatten__"):
        rest = tensor.__tensor_flatten__()[1]
    else:
        rest = {key: value for key, value in vars(tensor).items() if key not in inner}
    return (
        kind,
        shape,
        tensor.dtype,
        [(key, recipe(name, part)) for key, part in inner.items()],
        rest,
    )


def parts(tensor: torch.Tensor, path: str = "") -> dict[str, torch.Tensor]:
    """The plain tensors inside, by `/`-separated path, in the order that `rebuild` takes them."""
    if is_plain(tensor):
        return {path: tensor.detach()}
    if not _internals.has_no_storage(type(tensor)):
        return {path: _internals.without_subclass(tensor)}
    found = (parts(part, f"{path}/{key}") for key, part in _inner(tensor).items())
    return {name: part for some in found for name, part in some.items()}


def rebuild(how: Recipe, plain: Iterator[torch.Tensor]) -> torch.Tensor:
    if how is None:
        return next(plain)
    kind, shape, dtype, recipes, rest = how
    if recipes is None:
        tensor: torch.Tensor = next(plain).as_subclass(kind)
        vars(tensor).update(rest)
        return tensor
    inner = {key: rebuild(part, plain) for key, part in recipes}
    if hasattr(kind, "__tensor_unflatten__"):
        strides = torch.empty(shape, device="meta").stride()
        tensor = kind.__tensor_unflatten__(inner, rest, torch.Size(shape), strides)
        return tensor
    tensor = _internals.new_wrapper(kind, shape, dtype, next(iter(inner.values())).device)
    vars(tensor).update(rest | inner)
    return tensor


def rewrap(how: Recipe, plain: torch.Tensor) -> torch.Tensor:
    """A thin subclass around `plain`, whatever shape the recipe's tensor had."""

    def resized(part: Recipe) -> Recipe:
        if part is None:
            return None
        kind, _, dtype, recipes, rest = part
        inner = recipes and [(key, resized(value)) for key, value in recipes]
        return kind, tuple(plain.shape), dtype, inner, rest

    return rebuild(resized(how), iter([plain]))


def copy_parts(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Makes `target` equal to `source` bit for bit, if both are encoded alike."""
    mine, theirs = parts(target), parts(source)
    shapes = [{key: (t.shape, t.dtype) for key, t in some.items()} for some in (mine, theirs)]
    if type(target) is not type(source) or shapes[0] != shapes[1]:
        return False
    for key, part in mine.items():
        part.copy_(theirs[key])
    # A scale may be a plain number.
    numbers = {key: value for key, value in vars(source).items() if type(value) in (int, float)}
    vars(target).update(numbers)
    return True


def decoded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The elements of any tensor, as a plain one on the CPU."""
    if type(tensor).dequantize is not torch.Tensor.dequantize:
        tensor = tensor.dequantize().view(tensor.shape)
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach())


def _inner(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        found = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    else:
        found = vars(tensor)
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}
