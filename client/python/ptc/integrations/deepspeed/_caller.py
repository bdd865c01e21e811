"""Tells what kind of loop asks a loader for its batches, and what may end it.

DeepSpeed leaves the loop to the script, and every generation runs the script from its top. How a
loader must go on, and whether it can, therefore depends on the code that reads it.
"""

import dis
import functools
import inspect
from types import CodeType, FrameType
from typing import NamedTuple, Self

from deepspeed.utils import RepeatingLoader

# The beginnings of the names of operations that may let a value decide something, or only show it.
_DECIDING = ("COMPARE_OP", "POP_JUMP", "TO_BOOL", "GET_ITER", "STORE_", "RETURN_VALUE", "YIELD")
_SHOWING = ("POP_TOP", "FORMAT_", "CONVERT_VALUE", "BUILD_MAP", "BUILD_CONST_KEY_MAP")


class Caller(NamedTuple):
    """
    Attributes:
        repeats: It is a `RepeatingLoader`, which takes an empty epoch for an error.
        loops: It is a `for` loop, and not a call such as `next` or `list`.
        counts: Something other than the end of the data decides when the script stops.
        epoch: The script's variable of that name, if it is a number.
    """

    repeats: bool
    loops: bool
    counts: bool
    epoch: int | None

    @classmethod
    def of(cls, frame: FrameType) -> Self:
        if frame.f_code is RepeatingLoader.__next__.__code__:
            return cls(repeats=True, loops=False, counts=True, epoch=None)
        outer = frame
        # Generators, such as a progress bar's, only hand batches on.
        while outer.f_code.co_flags & inspect.CO_GENERATOR and outer.f_back is not None:
            outer = outer.f_back
        counts = _is_calling(outer)
        epoch = None if counts else _variable(outer, "epoch")
        return cls(False, not _is_calling(frame), counts, epoch if type(epoch) is int else None)


def is_script(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("deepspeed.", "ptc.", "torch."))


def may_end_loop(frame: FrameType) -> bool:
    """False if the frame only logs the number that it is reading, or takes it modulo something."""
    return _may_decide(frame.f_code, frame.f_lasti)


@functools.cache
def _may_decide(code: CodeType, offset: int) -> bool:
    for operation in dis.get_instructions(code):
        if operation.offset > offset:
            if operation.opname.startswith(_DECIDING):
                break
            if operation.opname.startswith(_SHOWING) or operation.argrepr == "%":
                return False
    return True


def _variable(frame: FrameType, name: str) -> object:
    variables, code = frame.f_locals, frame.f_code
    value = variables.get(name)
    # Before Python 3.13, a function's frame keeps this copy of its variables, and with it the last
    # batch's tensors for a whole epoch. The arguments stay, for a script that has kept `locals()`.
    if code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for other in variables.keys() - arguments:
            del variables[other]
    return value


def _is_calling(frame: FrameType) -> bool:
    operations = dis.get_instructions(frame.f_code)
    running = [operation for operation in operations if operation.offset <= frame.f_lasti][-1]
    return "CALL" in running.opname
