"""The model and its optimizer under pipeline, data (FSDP2) and tensor parallelism.

This is plain PyTorch. spec.json describes the same cuts to ptcd, so that it can plan for them.
"""

from typing import Any

import torch
import torch.distributed as dist
from batches import IGNORED, Batch
from model import GPT, HEADS, LAYERS
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

_AXES = ("pp", "dp", "tp")
# Optimizer settings are then saved by parameter name, and so mean the same on any pipeline stage.
_BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


class Trainer:
    """One rank's part of the training. It computes the same losses on every mesh."""

    def __init__(self, axes: dict[str, int]) -> None:
        """`axes` has the size of each axis, from the slowest to the fastest in rank order."""
        self._mesh = _device_mesh(axes)
        torch.manual_seed(0)
        self._model = GPT()
        _keep_stage(self._model, self._mesh["pp"])
        _shard(self._model, self._mesh["dp"], self._mesh["tp"])
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-3)
        self._pipeline: ScheduleGPipe | None = None
        self._loss_scale = 1.0

    def train(self, batch: Batch) -> float:
        """Takes one step, and returns the mean loss of the whole global batch."""
        tokens = (batch.targets != IGNORED).sum()
        dist.all_reduce(tokens, group=self._mesh.get_group("dp"))
        # FSDP averages the ranks' gradients, where we want their sum.
        self._loss_scale = self._mesh["dp"].size() / tokens.item()
        losses = self._forward_and_backward(batch)
        self._optimizer.step()
        self._optimizer.zero_grad()
        total = torch.tensor(sum(loss.item() for loss in losses), dtype=torch.float64)
        dist.all_reduce(total)
        return total.item() / (self._mesh["dp"].size() * self._mesh["tp"].size())

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer, options=_BY_NAME)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self._model,
            self._optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=_BY_NAME,
        )

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._loss_scale * functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )

    def _forward_and_backward(self, batch: Batch) -> list[Tensor]:
        """Returns the losses of the micro-batches; none except on the last stage."""
        stages = self._mesh["pp"]
        if stages.size() == 1:
            loss = self._loss(self._model(batch.inputs), batch.targets)
            loss.backward()
            return [loss]
        index = stages.get_local_rank()
        if self._pipeline is None:
            stage = PipelineStage(
                self._model, index, stages.size(), torch.device("cpu"), group=stages.get_group()
            )
            micro_batches = 1 if len(batch.inputs) % 2 else 2
            self._pipeline = ScheduleGPipe(stage, micro_batches, self._loss, scale_grads=False)
        losses: list[Tensor] = []
        inputs = [batch.inputs] if index == 0 else []
        self._pipeline.step(*inputs, target=batch.targets, losses=losses, return_outputs=False)
        return losses


def _device_mesh(axes: dict[str, int]) -> DeviceMesh:
    others = any(size > 1 for axis, size in axes.items() if axis not in _AXES)
    if others or axes["pp"] > LAYERS or HEADS % axes["tp"]:
        raise ValueError(
            f"the model runs on pp up to {LAYERS}, any dp, and tp that divides {HEADS}; not {axes}"
        )
    names = tuple(axis for axis in axes if axis in _AXES)
    return init_device_mesh("cpu", tuple(axes[axis] for axis in names), mesh_dim_names=names)


def _keep_stage(model: GPT, stages: DeviceMesh) -> None:
    index = stages.get_local_rank()
    own_layers = torch.arange(LAYERS).tensor_split(stages.size())[index].tolist()
    for layer in set(range(LAYERS)).difference(own_layers):
        del model.layers[str(layer)]
    if index > 0:
        model.embed = nn.Identity()
    if index < stages.size() - 1:
        model.head = nn.Identity()


def _shard(model: GPT, data: DeviceMesh, tensor: DeviceMesh) -> None:
    for layer in model.layers.values():
        if tensor.size() > 1:
            columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
            rows = {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(layer, tensor, {**columns, **rows})
        if data.size() > 1:
            fully_shard(layer, mesh=data)
    if data.size() > 1:
        fully_shard(model, mesh=data)
