"""Tells what kind of loop asks a loader for its batches.

DeepSpeed leaves the loop to the script, and every generation runs the script from its top. How a
loader must go on, and whether it can, therefore depends on the code that reads it.
"""

import dis
import inspect
from types import FrameType
from typing import NamedTuple, Self

from deepspeed.utils import RepeatingLoader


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
        epoch = None if counts else outer.f_locals.get("epoch")
        return cls(False, not _is_calling(frame), counts, epoch if type(epoch) is int else None)


def is_script(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("deepspeed.", "ptc.", "torch."))


def _is_calling(frame: FrameType) -> bool:
    operations = dis.get_instructions(frame.f_code)
    running = [operation for operation in operations if operation.offset <= frame.f_lasti][-1]
    return "CALL" in running.opname
