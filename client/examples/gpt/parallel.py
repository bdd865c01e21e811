"""Runs the model under pipeline, data and tensor parallelism.

This is plain PyTorch. spec.json describes the same cuts to ptcd, so that it can plan for them.
"""

import torch
import torch.distributed as dist
from model import GPT, HEADS
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

# The target of a position that counts for nothing.
IGNORED = -100
_MICRO_BATCHES = 2


class Parallel:
    """Cuts a model down to this rank's part. Loss and gradients are the same on every mesh."""

    def __init__(self, model: GPT, mesh: DeviceMesh, *, ddp: bool = False) -> None:
        stages, self._data, self._tensor = mesh["pp"], mesh["dp"], mesh["tp"]
        _check(model, mesh, ddp)
        self._device = torch.device(mesh.device_type)
        self._loss_scale = 1.0
        self._pipeline: ScheduleGPipe | None = None
        _keep_stage(model, stages)
        self._model: nn.Module = model.to(self._device)
        if self._tensor.size() > 1:
            _split_layers(model, self._tensor)
        if ddp:
            self._model = nn.parallel.DistributedDataParallel(model, device_mesh=self._data)
        elif self._data.size() > 1:
            for module in (*model.layers.values(), model):
                fully_shard(module, mesh=self._data)
        self._stage = stages.get_local_rank()
        if stages.size() > 1:
            group = stages.get_group()
            stage = PipelineStage(model, self._stage, stages.size(), self._device, group=group)
            self._pipeline = ScheduleGPipe(stage, _MICRO_BATCHES, self._loss, scale_grads=False)

    def forward_and_backward(self, inputs: Tensor, targets: Tensor) -> float:
        """Takes this rank's share of a global batch, and returns the mean loss of all of it."""
        inputs, targets = inputs.to(self._device), targets.to(self._device)
        # Shares may be uneven, so each token is weighed against those of the whole batch.
        tokens = (targets != IGNORED).sum()
        dist.all_reduce(tokens, group=self._data.get_group())
        # DDP and FSDP2 average the ranks' gradients, where we want their sum.
        self._loss_scale = self._data.size() / tokens.item()
        if self._pipeline is None:
            losses = [self._loss(self._model(inputs), targets)]
            losses[0].backward()
        else:
            losses = self._run_pipeline(self._pipeline, inputs, targets)
        total = torch.tensor(sum(loss.item() for loss in losses), dtype=torch.float64)
        dist.all_reduce(total)
        return total.item() / (self._data.size() * self._tensor.size())

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._loss_scale * functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )

    def _run_pipeline(
        self, pipeline: ScheduleGPipe, inputs: Tensor, targets: Tensor
    ) -> list[Tensor]:
        """Returns the losses of the micro-batches; none except on the last stage."""
        # Rows that count for nothing give the micro-batches one shape.
        rows = (0, 0, 0, -len(inputs) % _MICRO_BATCHES)
        arguments = [functional.pad(inputs, rows)] if self._stage == 0 else []
        targets = functional.pad(targets, rows, value=IGNORED)
        losses: list[Tensor] = []
        pipeline.step(*arguments, target=targets, losses=losses, return_outputs=False)
        return losses


def _check(model: GPT, mesh: DeviceMesh, ddp: bool) -> None:
    pp, dp, tp = (mesh[axis].size() for axis in ("pp", "dp", "tp"))
    if pp * dp * tp != mesh.size() or pp > len(model.layers) or HEADS % tp:
        raise ValueError(
            f"the model runs on pp up to {len(model.layers)}, any dp, and tp that divides {HEADS}; "
            f"not on {mesh}"
        )
    if ddp and dp != mesh.size():
        raise ValueError(f"DDP takes a mesh of dp alone, not {mesh}")


def _keep_stage(model: GPT, stages: DeviceMesh) -> None:
    index = stages.get_local_rank()
    layers = torch.arange(len(model.layers))
    own_layers = layers.tensor_split(stages.size())[index]
    for layer in set(layers.tolist()).difference(own_layers.tolist()):
        del model.layers[str(layer)]
    if index > 0:
        model.embed = nn.Identity()
    if index < stages.size() - 1:
        model.head = nn.Identity()


def _split_layers(model: GPT, tensor: DeviceMesh) -> None:
    for layer in model.layers.values():
        # Every rank has made the same weights, so none needs to send them.
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        rows = {name: RowwiseParallel() for name in ("out", "down")}
        parallelize_module(layer, tensor, {**columns, **rows}, src_data_rank=None)
