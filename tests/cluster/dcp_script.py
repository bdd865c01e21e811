"""Takes two steps, with dcp's save and load. Prints the step and state before and after."""

import hashlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ptc
import ptc.torch


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def show(step):
    tensors = [t for p in model.parameters() for t in (p, optimizer.state[p]["exp_avg_sq"])]
    data = b"".join(tensor.full_tensor().numpy(force=True).tobytes() for tensor in tensors)
    if job.rank == 0:
        print(step, hashlib.sha256(data).hexdigest())


def train():
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


with ptc.attach() as job:
    dist.init_process_group("gloo")
    model = fully_shard(torch.nn.Linear(3, 5), mesh=init_device_mesh("cpu", (job.data_size,)))
    optimizer = torch.optim.Adam(model.parameters())
    reader, loaded = ptc.torch.Reader(job), state()
    if reader.step is not None:
        dcp.load(loaded, storage_reader=reader)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    show(step := reader.step or 0)

    train()
    dcp.save(state(), storage_writer=ptc.torch.Writer(job, step + 1))
    train()
    show(step + 2)
    saving = dcp.async_save(
        state(),
        storage_writer=ptc.torch.Writer(job, step + 2),
        process_group=dist.new_group(backend="gloo"),
    )
    train()
    saving.result()
    job.wait(step + 2)
    dist.destroy_process_group()
