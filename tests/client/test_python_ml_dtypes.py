"""Arrays of the types that ml_dtypes adds to numpy, as JAX has them."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ptc

TYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def state_of(values):
    return {
        "bare": values.copy(),
        "strided": values.copy().T[::2],
        "scalar": values[3, 5, ...].copy(),
        "shard": ptc.Shard(values.copy(), values.shape),
        "own": ptc.PerRank(values.copy()),
    }


def bytes_of(state):
    arrays = {**state, "shard": state["shard"].array, "own": state["own"].value}
    return {name: array.tobytes() for name, array in arrays.items()}


@pytest.mark.parametrize("name", TYPES)
def test_every_bit_pattern_comes_back(lone_rank, name):
    width = np.dtype(TYPES[name]).itemsize
    bits = np.arange(256**width, dtype=f"u{width}").reshape(16, -1)
    values = bits.view(TYPES[name])
    lone_rank.save(1, state_of(values) | {"scalar": values[3, 5]})
    lone_rank.wait(1)

    _, loaded = lone_rank.load(into=state_of(np.zeros_like(values)))
    assert bytes_of(loaded) == bytes_of(state_of(values))
    assert {tensor.dtype for tensor in lone_rank._describe(None, 10).tensors} == {name}
    np.testing.assert_array_equal(lone_rank.load()[1]["bare"], bits, strict=True)


def test_shards_are_cut_again_and_unsigned_arrays_stand_in(jobs):
    name = jobs.create("dp=2", "n0:0-1")
    whole = np.linspace(-3, 3, 12).astype(ml_dtypes.bfloat16).reshape(4, 3)
    ranks = [jobs.attach(name, rank) for rank in range(2)]
    ranks[0].save(1, {"w": ptc.Shard(whole[:2], (4, 3))})
    ranks[1].save(1, {"w": ptc.Shard(whole[2:].view(np.uint16), (4, 3), (2, 0), dtype="BF16")})
    ranks[0].wait(1)

    column = np.zeros((4, 1), ml_dtypes.bfloat16)
    ranks[0].load(into={"w": ptc.Shard(column, (4, 3), (0, 2), dtype="BF16")})
    assert column.tobytes() == whole[:, 2].tobytes()


def test_one_type_never_passes_for_another(lone_rank):
    values = np.ones(2, ml_dtypes.float8_e4m3fn)
    with pytest.raises(ptc.Error, match=r"'w'.*F8_E5M2 needs uint8, not float8_e4m3fn"):
        lone_rank.save(1, {"w": ptc.Shard(values, [2], dtype="F8_E5M2")})
    with pytest.raises(ptc.Error, match=r"'w'.*int4.*unsigned integers"):
        lone_rank.save(1, {"w": np.ones(2, ml_dtypes.int4)})
    lone_rank.save(1, {"w": values})
    lone_rank.wait(1)
    with pytest.raises(ptc.Error, match="F8_E5M2"):
        lone_rank.load(into={"w": np.ones(2, ml_dtypes.float8_e5m2)})


def test_ptc_does_not_import_ml_dtypes():
    check = "import sys, ptc; sys.exit('ml_dtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
