"""A module with a sharded state dict of its own, whose state follows from the step."""

import os
import sys

import pytest
import torch

sys.path.insert(0, "client/examples/frameworks")
import megatron_on_cpu  # noqa: F401
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.optimizer import FP32Optimizer
from megatron.core.transformer import MegatronModule, TransformerConfig

import ptc
from ptc.integrations.megatron import Training
from tests.frameworks import probe

WHOLE = torch.arange(24.0).view(4, 6)


class Custom(MegatronModule):
    """Its weight is cut by columns, and filed transposed, as the second layer of two."""

    def __init__(self, sizes):
        super().__init__(TransformerConfig(num_layers=1, num_attention_heads=2, **sizes))
        self.rank = parallel_state.get_tensor_model_parallel_rank()
        self.ranks = parallel_state.get_tensor_model_parallel_world_size()
        self.own = WHOLE.chunk(self.ranks, 1)[self.rank]
        self.weight = torch.nn.Parameter(torch.zeros(self.own.shape))
        self.register_buffer("statistic", torch.zeros(2))
        self.notes = []
        self.model_type = ModelType.encoder_or_decoder

    def set_input_tensor(self, _):
        pass

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def sharded_state_dict(self):
        def build(key, weight, replica_id, _):
            cuts = (0, 1, 2), (1, self.rank, self.ranks)
            filed = weight.t().contiguous()
            return {"t": ShardedTensor.from_rank_offsets(key, filed, *cuts, prepend_axis_num=1)}

        replica = {"replica_id": self.rank}
        return {
            "weight": ShardedTensorFactory("w", self.weight, build, lambda parts: parts["t"].t()),
            "statistic": ShardedTensor.from_rank_offsets("s", self.statistic, **replica),
            "_extra_state": ShardedObject("notes", self.notes, (1,), (0,), **replica),
            "unsaved": LocalNonpersistentObject(lambda: None),
        }


def refusals(training, model, optimizer):
    data = torch.arange(10)
    sizes = {"global_batch_size": 4, "micro_batch_size": 3}
    offloading = FP32Optimizer(optimizer, OptimizerConfig(optimizer_cpu_offload=True), None)
    cases = {
        "restore first": training.end_step,
        "has no sharded_state_dict": lambda: training.restore(torch.nn.Linear(1, 1), optimizer),
        "config has tensor_model_parallel_size=1": lambda: training.restore(Custom({}), optimizer),
        "cannot save a dict": lambda: training.restore(model, {}),
        "optimizer_cpu_offload": lambda: training.restore(model, offloading),
        "'model' is taken": lambda: training.restore(model, optimizer, extra={"model": 1}),
        "does not divide": lambda: training.batches(data, **sizes),
        "needs __len__": lambda: training.batches(iter(data), **sizes),
    }
    for message, call in cases.items():
        with pytest.raises(ptc.Error, match=message):
            call()
    probe.record(0, refused=len(cases))


def batches_and_reports(training, model):
    """Four samples to a step, in two passes."""

    def forward_step(micro_batches, _):
        return next(micro_batches).sum(), lambda loss: (loss, {"loss": loss})

    data = torch.ones(4 * (training.step + 2))
    batches = training.batches(data, global_batch_size=4, micro_batch_size=2)
    batch = next(batches)
    options = {"forward_step_func": forward_step, "model": model, "seq_length": 1}
    assert batch.forward_backward(**options, forward_only=True) == [{"loss": 2}] * 2
    model.config.calculate_per_token_loss = True
    with pytest.raises(ptc.Error, match="Return the count"):
        batch.forward_backward(**options, forward_only=True)
    with pytest.raises(ptc.Error, match="end_step once after each batch"):
        next(batches)


with Training() as training:
    training.initialize_model_parallel()
    model, average = Custom(training.parallel_sizes), Custom(training.parallel_sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)
    if os.environ["PTC_GENERATION"] == "1":
        refusals(training, model, optimizer)
    # As if from a checkpoint of step 1, which a job that has trained ignores.
    extra = {"average": (average,), "warming_up": True}
    resumed = training.restore(model, optimizer, extra=extra, iteration=1)

    if steps := training.step - 1:
        assert torch.equal(model.weight, -model.own * sum(range(steps + 1)))
        assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], model.own * steps)
        assert torch.equal(average.weight, 3 * model.own)
        assert (model.statistic.tolist(), model.notes) == ([5 * steps] * 2, ["rank 0"] * steps)
        assert (extra.get("last"), "warming_up" in extra) == (training.step, False)
    batches_and_reports(training, model)
    probe.record(training.step, resumed=resumed)

    for step in range(training.step + 1, 4):
        model.weight.grad = model.own.clone()
        optimizer.step()
        average.weight.data.copy_(3 * model.own)
        model.statistic += 5 + model.rank
        model.notes = [*model.notes, f"rank {model.rank}"]
        extra["last"] = step
        extra.pop("warming_up", None)
        probe.gate(step)
        training.end_step()
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
