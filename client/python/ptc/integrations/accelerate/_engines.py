"""DeepSpeed under Accelerate. Its engine updates the weights within a step's last `backward`."""

import copy
from typing import Any

from accelerate import DistributedType

from ptc.torch._session import Session

_SCHEDULE = "accelerate.deepspeed_schedule"


def in_use(accelerator: Any) -> bool:
    return bool(accelerator.distributed_type == DistributedType.DEEPSPEED)


def before_prepare(accelerator: Any, session: Session) -> None:
    """Takes out of the config what follows from the number of ranks."""
    config = accelerator.deepspeed_plugin.deepspeed_config
    if session.resumes:
        config["train_batch_size"] = "auto"
        if "scheduler" in config and "auto" in config["scheduler"].get("params", {}).values():
            config["scheduler"] = copy.deepcopy(session.constant(_SCHEDULE, config["scheduler"]))


def after_prepare(accelerator: Any, session: Session) -> None:
    config = accelerator.deepspeed_plugin.deepspeed_config
    if "scheduler" in config:
        session.constant(_SCHEDULE, copy.deepcopy(config["scheduler"]))


def unshared(weights: dict[str, Any]) -> dict[str, Any]:
    """ZeRO-3 on one CPU rank gives views of one buffer, which `save_model` takes for tied."""
    copies = {id(tensor): tensor.clone() for tensor in weights.values()}
    return {name: copies[id(tensor)] for name, tensor in weights.items()}


def trains(model: Any) -> bool:
    return getattr(model, "basic_optimizer", None) is not None


def state_of(engine: Any) -> Any:
    """The weights, optimizer and scheduler of an engine that trains."""
    from ptc.integrations.deepspeed import EngineState

    return EngineState(engine)
