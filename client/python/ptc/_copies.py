"""Moves bytes between arrays and blocks, to and from the places that the daemon names."""

from collections.abc import Sequence

import numpy as np

from ptc._arrays import DTYPES, Array, Description
from ptc._mappings import Memory
from ptc._proto import worker_pb2 as pb

# numpy copies a short run much faster as one element than as a row of bytes.
_SHORT_RUN_BYTES = 256


def write_arrays(
    descriptions: Sequence[Description],
    arrays: Sequence[Array],
    offsets_bytes: Sequence[int],
    block: Memory,
) -> None:
    """Writes each array at its offset, row-major and little-endian."""
    for description, array, offset in zip(descriptions, arrays, offsets_bytes, strict=True):
        if array.size:
            np.copyto(np.ndarray(array.shape, DTYPES[description.dtype], block, offset), array)


def new_array(fill: pb.Fill) -> Array:
    return np.empty(tuple(fill.shape), DTYPES[fill.dtype])


def fill_array(fill: pb.Fill, blocks: Sequence[Memory], array: Array) -> None:
    """Runs a copy list into an array of any strides and byte order."""
    if fill.absent or not array.size:
        return
    dtype = array.dtype.newbyteorder("<")
    direct = array.flags.c_contiguous and array.dtype == dtype
    staged = array if direct else np.empty(array.shape, dtype)
    target = staged.reshape(-1).view(np.uint8)
    if fill.padded:
        target.fill(0)
    for copy in fill.copies:
        np.copyto(
            _runs(copy, target, copy.target_offset_bytes, copy.target_strides_bytes),
            _runs(copy, blocks[copy.block], copy.source_offset_bytes, copy.source_strides_bytes),
        )
    if not direct:
        np.copyto(array, staged)


def _runs(copy: pb.Copy, memory: Memory, offset_bytes: int, strides: Sequence[int]) -> Array:
    """One side of a copy, as a view. numpy refuses one that reaches outside `memory`."""
    if copy.counts and copy.run_bytes <= _SHORT_RUN_BYTES:
        run = np.dtype((np.void, copy.run_bytes))
        return np.ndarray(tuple(copy.counts), run, memory, offset_bytes, tuple(strides))
    return np.ndarray((*copy.counts, copy.run_bytes), np.uint8, memory, offset_bytes, (*strides, 1))
