"""One rank of the PyTorch jobs in test_torch.py."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import ptc
import ptc.torch

LAYERS = 3
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


class Layer(nn.Module):
    """No size divides evenly, and `gate` has too few rows for every rank to get one."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 7)
        self.down = nn.Linear(7, 5)
        self.gate = nn.Linear(5, 1)
        self.register_buffer("scale", torch.rand(()))


class Training:
    def __init__(self, mesh, data_parallel, seed):
        torch.manual_seed(seed)
        layers = nn.ModuleDict({str(index): Layer() for index in range(LAYERS)})
        layers["1"].bfloat16()
        stage = torch.arange(LAYERS).tensor_split(mesh["pp"].size())[mesh["pp"].get_local_rank()]
        for index in set(range(LAYERS)) - set(stage.tolist()):
            del layers[str(index)]
        self.model = nn.ModuleDict({"layers": layers})
        for layer in layers.values():
            if mesh["tp"].size() > 1:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(layer, mesh["tp"], plan)
            if data_parallel == "fsdp":
                fully_shard(layer, mesh=mesh["dp"])
        if data_parallel == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model, device_mesh=mesh["dp"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / (1 + seed))
        table = torch.rand(3, 2)
        self.extra = {
            "table": distribute_tensor(table, mesh["tp"], [Shard(1)]),
            "history": [{"best": torch.rand(2)}, {"names": {f"run {seed}", "a", "b", "c"}}],
        }

    def step(self):
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach() * 3
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=BY_NAME)
        return {"model": model, "optimizer": optimizer, "extra": self.extra}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=BY_NAME,
        )
        self.extra = state["extra"]


def gather(tensor):
    if not any(isinstance(placement, _StridedShard) for placement in tensor.placements):
        return tensor.full_tensor()
    # full_tensor misplaces uneven rows here. FSDP2 cut each TP shard, so join them in that order.
    rows = tensor.to_local()
    for axis in ("dp", "tp"):
        pieces = [None] * tensor.device_mesh[axis].size()
        dist.all_gather_object(pieces, rows, tensor.device_mesh.get_group(axis))
        rows = torch.cat(pieces)
    return rows


def whole_values(name, value):
    """Yields each flattened name, with its whole tensor's bytes or with its value."""
    if isinstance(value, Mapping | list):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from whole_values(f"{name}.{key}", entry)
    elif isinstance(value, torch.Tensor):
        whole = gather(value) if isinstance(value, DTensor) else value
        yield name, whole.detach().reshape(-1).view(torch.uint8).numpy().tobytes()
    else:
        yield name, value


def run(name, rank, endpoint, rendezvous, data_parallel):
    """Loads if there is a snapshot, takes a step, and saves. Returns what it saw."""
    torch.set_num_threads(1)
    with ptc.attach(name, rank=rank, endpoint=endpoint) as job:
        axes = {axis: job.mesh[axis] for axis in ("pp", "dp", "tp")}
        ranks = axes["pp"] * axes["dp"] * axes["tp"]
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
        mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
        # Each generation starts from other numbers, so that a load that does nothing shows.
        training = Training(mesh, data_parallel, seed=job.generation)
        state = {"training": training, "own": ptc.PerRank("fresh")}
        reader = ptc.torch.Reader(job)
        if reader.step is not None:
            dcp.load(state, storage_reader=reader)
        seen = {"step": reader.step, "own": state["own"].value}
        seen["loaded"] = dict(whole_values("training", training.state_dict()))

        training.step()
        step = (reader.step or 0) + 1
        state["own"] = ptc.PerRank(f"rank {rank} at step {step}" + " " * 100 * rank)
        dcp.save(state, storage_writer=ptc.torch.Writer(job, step))
        job.wait(step, timeout=60)
        seen["saved"] = dict(whole_values("training", training.state_dict()))
        dist.barrier()
        dist.destroy_process_group()
        return seen
