"""Saves one step, with one tensor that differs by rank.

Usage: state_replicas.py buffer|parameter|moment
"""

import sys

import torch

import ptc.torch

with ptc.torch.Training(device="cpu") as training:
    model = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.Adagrad(model.parameters())
    training.restore({"model": model, "optimizer": optimizer})
    moment = optimizer.state[model.weight]["sum"]
    tensors = {"buffer": model.running_mean, "parameter": model.weight, "moment": moment}
    tensors[sys.argv[1]].detach().add_(training.job.rank)
    training.end_step()
