"""Makes a DeepSpeed script elastic: call `initialize` in place of `deepspeed.initialize`.

Outside a job, every function here leaves the script as it was.
"""

from ptc.integrations.deepspeed._calls import (
    init_distributed,
    initialize,
    keep,
    prepare,
    remaining_epochs,
)
from ptc.integrations.deepspeed._state import EngineState

__all__ = ["EngineState", "init_distributed", "initialize", "keep", "prepare", "remaining_epochs"]
