"""Adapters that make a training framework's scripts elastic. Import the one that you need.

`transformers`, `lightning`, `accelerate`, `deepspeed`, `megatron`, `torchtitan` and `jax` each have
an extra of the same name. None is imported here.
"""
