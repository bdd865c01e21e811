"""Makes a DeepSpeed script elastic."""

from ptc.integrations.deepspeed._state import EngineState

__all__ = ["EngineState"]
