"""Lets torchtitan, which expects GPUs, train on the CPU. ptc itself needs none of this.

Import it before anything else of torchtitan, and use `attn_backend="flex"`.
"""

import types
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


class _Device:
    """In place of `torch.cuda`."""

    def __getattr__(self, name: str) -> Any:
        answer = {
            "current_device": 0,
            "get_device_name": "cpu",
            "get_device_properties": types.SimpleNamespace(total_memory=1 << 34),
            "memory_stats": {},
        }.get(name)
        return lambda *_, **__: answer


def _document_mask(self: object, positions: torch.Tensor, **_: object) -> torch.Tensor:
    documents = (positions == 0).cumsum(0)
    return (documents[:, None] == documents).tril()


def _attend(
    self: object,
    q_THK: torch.Tensor,  # torchtitan shards the arguments by these names.
    k_THK: torch.Tensor,
    v_THV: torch.Tensor,
    *,
    attention_metadata: torch.Tensor,
    scale: float | None = None,
    **_: object,
) -> torch.Tensor:
    query, key, value = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_metadata, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def _install() -> None:
    # Other modules copy these when they are imported.
    utils.device_type, utils.device_module = "cpu", _Device()
    utils.get_local_device = lambda: torch.device("cpu")

    from torchtitan.models.common.attention import FlexInnerAttention

    # FlexAttention has no backward pass on the CPU.
    FlexInnerAttention.Config.build_attention_metadata = _document_mask
    FlexInnerAttention.forward = _attend
    # Compiling would take far longer than training.
    torch.compiler.set_stance("force_eager")

    # torchtitan scales gradients with a reduction that only NCCL has.
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(self: FSDPModule, factor: float) -> None:
        set_factor(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum  # type: ignore[method-assign]


_install()
