"""Makes torchtitan's training elastic: `elastic(config)` in a recipe, or this `Trainer`."""

try:
    from ptc.integrations.torchtitan._trainer import Trainer, elastic
except ImportError as error:
    raise ImportError(
        f"ptc's adapter supports torchtitan 0.4, on PyTorch 2.15 or newer: {error}"
    ) from error

__all__ = ["Trainer", "elastic"]
