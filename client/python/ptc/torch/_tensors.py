"""Shows PyTorch's tensors to the rest of the package as arrays."""

from collections.abc import Sequence

import torch

from ptc import _arrays
from ptc._arrays import Shard
from ptc._cuda import CudaArray
from ptc._errors import Error

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_STAND_INS = {
    dtype: torch.uint16 if name == "BF16" else torch.uint8
    for name, dtype in DTYPES.items()
    if name.startswith(("BF16", "F8"))
}


def can_share(tensor: torch.Tensor) -> bool:
    """Whether `as_shard` gives a view of the tensor's memory, and not a copy."""
    addressable = tensor.is_cpu or (_on_nvidia_gpu(tensor) and tensor.is_contiguous())
    return addressable and not tensor.is_conj() and not tensor.is_neg()


def _on_nvidia_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None


def as_shard(
    name: str, tensor: torch.Tensor, global_shape: Sequence[int], offset: Sequence[int]
) -> Shard:
    """The box of a larger tensor that `tensor` holds."""
    if (dtype := _NAMES.get(tensor.dtype)) is None:
        raise Error(f"{name!r} is {tensor.dtype}, which is none of {', '.join(DTYPES)}")
    if tensor.layout != torch.strided or tensor.is_meta:
        raise Error(f"{name!r} has no dense data: it is {tensor.layout} on {tensor.device}")
    if _on_nvidia_gpu(tensor):
        if not can_share(tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        array = CudaArray(
            tensor.data_ptr(), tuple(tensor.shape), _arrays.DTYPES[dtype], stream, tensor
        )
        return Shard(array, global_shape, offset, dtype=dtype)
    if stand_in := _STAND_INS.get(tensor.dtype):
        tensor = tensor.detach().view(stand_in)
    return Shard(tensor.numpy(force=True), global_shape, offset, dtype=dtype)


def buffer_for(target: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The target itself where a load can fill it. Like DCP's own reader, we convert dtypes."""
    if target.dtype == dtype and can_share(target):
        return target
    return torch.empty(target.shape, dtype=dtype, device="cpu")


def take_from_buffer(target: torch.Tensor, buffer: torch.Tensor) -> None:
    if buffer is target:
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(buffer)


def several_shards(name: str) -> Error:
    return Error(
        f"this rank has several local shards of {name!r}. Use a DTensor, or state the boxes with "
        "ptc.Shard in job.save and job.load"
    )
