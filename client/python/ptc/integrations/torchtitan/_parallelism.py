"""torchtitan's parallel degrees, from the job's mesh."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ptc._errors import Error

_DEGREES = {
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "cp": "context_parallel_degree",
}


def data_size(mesh: Mapping[str, int]) -> int:
    """The number of ranks that read different data. `ep` ranks do."""
    return math.prod(size for axis, size in mesh.items() if axis not in _DEGREES)


def for_mesh(parallelism: Any, mesh: Mapping[str, int]) -> Any:
    """A copy of the script's ParallelismConfig, with the degrees of `mesh`."""
    changes = {field: mesh.get(axis, 1) for axis, field in _DEGREES.items()}
    replicas = _replicas(parallelism, data_size(mesh))
    changes["data_parallel_replicate_degree"] = replicas
    changes["data_parallel_shard_degree"] = data_size(mesh) // replicas
    if (stages := mesh.get("pp", 1)) > parallelism.pipeline_parallel_degree:
        # Most schedules need a micro-batch for each stage.
        changes["num_pp_microbatches"] = max(parallelism.num_pp_microbatches, stages)
    if (experts := mesh.get("ep", 1)) > 1:
        if parallelism.expert_parallel_degree == 1:
            raise Error(
                f"the job's mesh has ep={experts}, but the model was configured without expert "
                "parallelism. Set parallelism.expert_parallel_degree before the model's config is "
                "built, or use dp in place of ep"
            )
        changes["expert_parallel_degree"] = experts
    return dataclasses.replace(parallelism, **changes)


def check_first_mesh(parallelism: Any, mesh: Mapping[str, int]) -> None:
    """A job must begin as its script would, since the data ranks fix the samples for good."""
    for axis, field in _DEGREES.items():
        degree, size = getattr(parallelism, field), mesh.get(axis, 1)
        if degree not in (1, size):
            raise Error(
                f"the config has parallelism.{field}={degree}, but the job begins with "
                f"{axis}={size}. Give the job a mesh with {axis}={degree}, or leave the degree at "
                "1, so that the mesh decides"
            )


def _replicas(parallelism: Any, ranks: int) -> int:
    """Keeps the script's kind of data parallelism: FSDP, DDP, or HSDP as near as it divides."""
    replicas: int = parallelism.data_parallel_replicate_degree
    shards: int = parallelism.data_parallel_shard_degree
    if replicas == 1 or shards == -1:
        return math.gcd(replicas, ranks)
    return ranks // math.gcd(shards, ranks)
