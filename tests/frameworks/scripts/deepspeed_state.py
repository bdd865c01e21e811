"""Keeps engines of several kinds in one job: `deepspeed_state.py TURN STEPS CASE...`.

It writes what DeepSpeed's own calls show of each engine, after the restore and after training.
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed_parts import Model, samples, zero

import ptc.torch
from ptc.integrations.deepspeed import EngineState
from tests.frameworks import probe

TURN, STEPS = int(sys.argv[1]), int(sys.argv[2])
BF16 = {"bf16": {"enabled": True}}
# The first steps overflow.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 2}}
CPU = {"device": "cpu", "pin_memory": False}
SMALL = {"stage3_param_persistence_threshold": 10, "sub_group_size": 100}
CASES = {
    "stage0": zero(0),
    "stage0_bf16": zero(0) | BF16,
    "stage0_fp16": zero(0) | FP16,
    "stage1_bf16": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "stage2_aligned": zero(2, parameter_alignment=True) | BF16,
    "stage2_fp16": zero(2) | FP16,
    "stage2_offload": zero(2, offload_optimizer=CPU) | BF16,
    "stage3": zero(3),
    "stage3_fp16": zero(3, **SMALL) | FP16,
    "stage3_offload": zero(3, offload_optimizer=CPU, offload_param=CPU, **SMALL) | BF16,
    "stages": zero([1, 3, 0][TURN]),
    "stages_bf16": zero([0, 2, 3][TURN]) | BF16,
    "model": zero([3, 2, 0][TURN]) | BF16,
}


def build(case):
    model = Model(batch_norm=not ("bf16" in case or "fp16" in case), gain_shape=())
    config = case | {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,  # At stage 0, DeepSpeed cannot clip a scalar parameter.
        "zero_force_ds_cpu_optimizer": False,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3}},
    }
    optimizer = torch.optim.AdamW(model.groups(), 1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def trained(engine, parameter):
    """The master weight and the moments."""
    keys = ("exp_avg", "exp_avg_sq")
    if engine.zero_optimization():
        if not any(engine.basic_optimizer.state.values()):
            return [utils.safe_get_full_fp32_param(parameter)]
        moments = [utils.safe_get_full_optimizer_state(parameter, key) for key in keys]
        return [utils.safe_get_full_fp32_param(parameter), *moments]
    if engine.optimizer is not engine.basic_optimizer:
        groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
        parameter = {p: master for pair in groups for p, master in zip(*pair, strict=True)}[
            parameter
        ]
    state = engine.basic_optimizer.state.get(parameter)
    return [parameter, *(state[key] for key in keys if state)]


def describe(engine):
    module, wrapper = engine.module, engine.optimizer
    found = {name: value.clone() for name, value in module.named_buffers()}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            found[f"trained {name}"] = torch.stack(trained(engine, parameter)).detach()
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        found |= {name: value.detach().clone() for name, value in module.named_parameters()}
    if engine.fp16_enabled():
        scaler = getattr(wrapper, "loss_scaler", None) or wrapper.loss_scale_config
        found["scaler"] = {name: repr(value) for name, value in vars(scaler).items()}
    return found | {
        "steps": (engine.global_steps, engine.global_samples, engine.skipped_steps),
        "adam steps": {int(state["step"]) for state in wrapper.state.values() if state},
        "rates": (engine.get_lr(), engine.lr_scheduler.get_last_lr()),
        "schedule": engine.lr_scheduler.state_dict(),
    }


def write(moment):
    described = {name: describe(engine) for name, engine in engines.items()}
    torch.save(described, probe.folder() / f"{TURN}-{moment}-{dist.get_rank()}.pt")


with ptc.torch.Training() as training:
    torch.manual_seed(TURN)
    engines = {name: build(CASES[name]) for name in sys.argv[3:]}
    training.restore({name: EngineState(engine) for name, engine in engines.items()})
    write("restored")
    for _ in range(STEPS):
        first = 6 * training.step + 2 * dist.get_rank()
        for engine in engines.values():
            engine.backward(engine(torch.stack(samples(100)[first : first + 2])).mean())
            engine.step()
        training.end_step()
    for engine in engines.values():
        # After its own first step, DeepSpeed shows the moments of the first group only.
        if engine.zero_optimization_stage() in (1, 2):
            engine.optimizer._relink_hp_params_optimizer_state()
    write("trained")
