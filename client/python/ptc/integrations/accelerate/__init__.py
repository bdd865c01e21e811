"""Makes a Hugging Face Accelerate script elastic: import `Accelerator` from here."""

from ptc.integrations.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
