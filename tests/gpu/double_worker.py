"""Saves arrays from the CUDA driver's double, and loads them back. Run by test_python_double.py."""

import ctypes

import numpy as np
from cuda.bindings import driver

import ptc


def call(function, *arguments):
    code, *results = function(*arguments)
    assert not code, code
    return results[0] if results else None


class OnDevice:
    def __init__(self, values, stream=None):
        self.like = values = np.ascontiguousarray(values)
        self.address = int(call(driver.cuMemAlloc, values.nbytes))
        call(driver.cuMemcpyHtoDAsync, self.address, values.ctypes.data, values.nbytes, 0)
        self.__cuda_array_interface__ = {
            "data": (self.address, False),
            "shape": values.shape,
            "typestr": values.dtype.str,
            "stream": stream,
        }

    def read(self):
        values = np.empty_like(self.like)
        call(driver.cuMemcpyDtoHAsync, values.ctypes.data, self.address, values.nbytes, 0)
        return values


call(driver.cuInit, 0)
context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0))
call(driver.cuCtxPushCurrent, context)
stream = int(call(driver.cuStreamCreate, 0))
whole = np.arange(8 * 512, dtype=np.float32).reshape(8, 512)
state = {"w": ptc.Shard(OnDevice(whole, stream), whole.shape, (0, 0)), "b": OnDevice(whole[0])}
with ptc.attach() as job:
    job.save(1, state)
    job.wait(1)
    assert ctypes.CDLL("libcuda.so.1").DoublePinnedBytes() >= whole.nbytes
    assert (job.load()[1]["w"] == whole).all()
    # One copy, rows with a pitch, and rows so short that the host gathers them.
    for width in 512, 128, 4:
        target = OnDevice(np.zeros((8, width), np.float32), stream if width == 128 else None)
        job.load(into={"w": ptc.Shard(target, whole.shape, (0, 512 - width))})
        assert (target.read() == whole[:, -width:]).all(), width
    target.__cuda_array_interface__["data"] = whole.ctypes.data, False
    try:
        job.save(2, {"w": target})
    except ptc.Error as error:
        print(error)
assert ctypes.CDLL("libcuda.so.1").DoublePinnedBytes() == 0
