"""For `rig.forking_python`: what DeepSpeed would otherwise spend seconds on in every worker."""

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  It imports PyTorch's compiler.
from deepspeed.ops.op_builder import builder

import ptc.integrations.deepspeed  # noqa: F401

builder._cpu_info()
