"""Copies between a GPU's memory and the arena, through the CUDA driver that the process has."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ptc._errors import Error
from ptc._mappings import Memory

# A pin keeps its pages even after the daemon has freed the block, so one that is idle must go.
_IDLE_SAVES = 8


@dataclasses.dataclass(eq=False)
class CudaArray:
    """A contiguous array in a GPU's memory.

    Copies run on `stream`, after the work queued there; with None, after all of the device's work.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stream: int | None
    owner: object

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def from_interface(value: Any, to_fill: bool) -> CudaArray:
    """Reads `__cuda_array_interface__`, as CuPy, Numba, JAX and PyTorch offer it."""
    interface = value.__cuda_array_interface__
    address, read_only = interface["data"]
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    packed = [dtype.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    strides = zip(shape, interface.get("strides") or packed, packed, strict=True)
    if 0 not in shape and any(size > 1 and actual != wanted for size, actual, wanted in strides):
        raise ValueError("an array on a GPU must be contiguous")
    if interface.get("mask") is not None or dtype != dtype.newbyteorder("<"):
        raise ValueError("an array on a GPU must be little-endian, and have no mask")
    if to_fill and read_only:
        raise ValueError("the array is read-only")
    return CudaArray(address or 0, shape, dtype, interface.get("stream"), value)


@functools.cache
def _driver() -> Any:
    """NVIDIA's bindings, which are imported late because most programs never need them."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error("an array is on a GPU, so ptc needs: pip install cuda-bindings") from None
    return driver


def _call(name: str, *arguments: object) -> Any:
    """Returns the function's result, if it has one."""
    driver = _driver()
    try:
        code, *results = getattr(driver, name)(*arguments)
    except RuntimeError as error:
        raise Error(f"an array is on a GPU, but the CUDA driver is missing: {error}") from None
    if code:
        _, reason = driver.cuGetErrorString(code)
        raise Error(f"CUDA's {name} failed: {(reason or b'').decode()} ({int(code)})")
    return results[0] if results else None


@functools.cache
def _context(ordinal: int) -> object:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))


@contextlib.contextmanager
def _on_device(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _context(ordinal))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent()


def queue_of(array: CudaArray) -> tuple[int, int | None]:
    """The device and the stream on which an array that is not empty is copied."""
    ordinal = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return _call("cuPointerGetAttribute", ordinal, array.address), array.stream


class Stream:
    """Queues copies. Addresses and sizes are not checked."""

    def __init__(self, handle: int | None) -> None:
        self._handle = handle or 0

    def to_host(self, target: int, source: int, size_bytes: int) -> None:
        _call("cuMemcpyDtoHAsync", target, source, size_bytes, self._handle)

    def to_device(self, target: int, source: int, size_bytes: int) -> None:
        _call("cuMemcpyHtoDAsync", target, source, size_bytes, self._handle)

    def rows_to_device(
        self, target: tuple[int, int], source: tuple[int, int], row_bytes: int, count: int
    ) -> None:
        """Each side is the address of its first row, and the distance from row to row."""
        rows, memory = _driver().CUDA_MEMCPY2D(), _driver().CUmemorytype
        rows.srcMemoryType = memory.CU_MEMORYTYPE_HOST
        rows.dstMemoryType = memory.CU_MEMORYTYPE_DEVICE
        rows.srcHost, rows.srcPitch = source
        rows.dstDevice, rows.dstPitch = target
        rows.WidthInBytes, rows.Height = row_bytes, count
        _call("cuMemcpy2DAsync", rows, self._handle)

    def zero(self, target: int, size_bytes: int) -> None:
        _call("cuMemsetD8Async", target, 0, size_bytes, self._handle)

    def finish(self) -> None:
        _call("cuStreamSynchronize", self._handle)


@contextlib.contextmanager
def stream(device: int, handle: int | None) -> Iterator[Stream]:
    """Waits for the copies at its end, also after an error: they must not outlast a loan."""
    with _on_device(device):
        if handle is None:
            _call("cuCtxSynchronize")
        queue = Stream(handle)
        try:
            yield queue
        finally:
            queue.finish()


def _unregister(process: int, device: int, memory: Memory) -> None:
    if os.getpid() == process:
        with contextlib.suppress(Error), _on_device(device):
            _call("cuMemHostUnregister", memory.ctypes.data)


class _Pin:
    """Keeps a mapping registered, and so also mapped, for as long as it lives."""

    def __init__(self, device: int, memory: Memory) -> None:
        self.last_save = 0
        portable = _driver().CU_MEMHOSTREGISTER_PORTABLE
        try:
            _call("cuMemHostRegister", memory.ctypes.data, memory.size, portable)
        except Error as error:
            message = f"saves from the GPU are slow, since the arena cannot be pinned: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        finalizer = weakref.finalize(self, _unregister, os.getpid(), device, memory)
        finalizer.atexit = False  # type: ignore[misc]


class Pins:
    """The blocks that are registered with the driver, so that a GPU writes to them directly."""

    def __init__(self) -> None:
        self._by_address: dict[int, _Pin] = {}
        self._saves = 0

    def hold(self, device: int, block: Memory) -> None:
        """Called for each save, with the device current."""
        self._saves += 1
        address = block.ctypes.data
        if address not in self._by_address:
            self._by_address[address] = _Pin(device, block)
        self._by_address[address].last_save = self._saves
        self._by_address = {
            address: pin
            for address, pin in self._by_address.items()
            if self._saves - pin.last_save < _IDLE_SAVES
        }

    def clear(self) -> None:
        self._by_address.clear()
