"""What models of transformers and peft call their tensors, and which of them they tie.

Neither library is imported: a model of theirs can exist only if the script has done that.
"""

import copy
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

_BASE_FILE = "model.safetensors"
# Where a PeftModel has the model that it adapts. Adapter files begin their names with it.
_ADAPTED = "base_model.model."
# Where peft's wrappers keep the layer that they wrap.
_WRAPPED = re.compile(r"(base_layer\.|original_module\.|token_adapter\.(?=base_layer\.))+")


def _is(module: nn.Module, library: str, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(library), kind, ()))


def _is_transformer(module: nn.Module) -> bool:
    return _is(module, "transformers.modeling_utils", "PreTrainedModel")


def _is_peft(module: nn.Module) -> bool:
    return _is(module, "peft.peft_model", "PeftModel")


def _is_peft_wrapper(module: nn.Module) -> bool:
    tuner = _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    return tuner or _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def outermost(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The models of either library in `module` that are inside no other, each with its path."""
    if _is_peft(module) or _is_transformer(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from outermost(child, f"{path}.{name}" if path else name)


class Model:
    """One such model. In the snapshot, its names begin with `prefix`, and are among `tensors`."""

    def __init__(self, module: Any, prefix: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.prefix = prefix
        self._module = module
        self._tensors = {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
        self._base, self._base_prefix = module, prefix
        if _is_peft(module):
            self._base = module.get_base_model()
            self._base_prefix += "base_model." if self._base is module.base_model else _ADAPTED
        self._wrappers = {
            path.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", "") + "."
            for path, layer in self._base.named_modules(remove_duplicate=False)
            if _is_peft_wrapper(layer)
        }
        # Each tensor's name in the model without adapters, and its name in the snapshot.
        self._base_names = {
            unwrapped: name
            for name in tensors
            if name.startswith(self._base_prefix)
            and (unwrapped := self._unwrap(name.removeprefix(self._base_prefix)))
        }

    def prefixes(self) -> set[str]:
        """Those by which an export may select it."""
        return {self.prefix, self._base_prefix}

    def declared_ties(self) -> dict[str, str]:
        """Second names and their first, also where a pipeline stage has only one of them."""
        try:
            ties = self._base.get_expanded_tied_weights_keys(all_submodels=True)
        except AttributeError:  # It is no model of transformers 5.
            return {}
        except ValueError:  # Its patterns match nothing on this stage.
            ties = getattr(self._base, "all_tied_weights_keys", {})

        def saved(name: str) -> str:
            return self._base_names.get(name, self._base_prefix + name)

        return {saved(name): saved(first) for name, first in ties.items()}

    def layout(self) -> dict[str, Any]:
        """The model's entry in an export record."""
        texts = {"config.json": self._config()} if _is_transformer(self._base) else {}
        if not self._wrappers and not _is_peft(self._module):
            return {"texts": texts}
        weights = {_BASE_FILE: self._base_names}
        for adapter, config in self._module.peft_config.items():
            # These work out what they save, while an export can only copy tensors.
            if config.is_prompt_learning or config.peft_type == "ADALORA":
                raise ValueError(f"peft computes the file of a {type(config).__name__}")
            folder = "" if adapter == "default" else f"{adapter}/"
            weights[f"{folder}adapter_model.safetensors"] = self._adapter_names(adapter)
            texts[f"{folder}adapter_config.json"] = self._adapter_config(config)
        return {"weights": weights, "texts": texts}

    def _unwrap(self, name: str) -> str | None:
        """None for a tensor of an adapter."""
        for dot in re.finditer(r"\.", name):
            path, rest = name[: dot.end()], name[dot.end() :]
            if path in self._wrappers:
                wrapped = _WRAPPED.match(rest)
                return path + rest[wrapped.end() :] if wrapped else None
        return name

    def _adapter_names(self, adapter: str) -> dict[str, str]:
        """Has peft select and rename stand-ins, which need no memory and no other rank."""
        stand_ins = {
            name: torch.empty(tensor.shape, device="meta") for name, tensor in self._tensors.items()
        }
        names = {id(tensor): self.prefix + name for name, tensor in stand_ins.items()}
        chosen = sys.modules["peft"].get_peft_model_state_dict(
            self._module, stand_ins, adapter_name=adapter, save_embedding_layers=False
        )
        if computed := [name for name, tensor in chosen.items() if id(tensor) not in names]:
            raise ValueError(f"peft computes {computed[0]!r}")
        start = "" if _is_peft(self._module) else _ADAPTED
        return {start + name: names[id(tensor)] for name, tensor in chosen.items()}

    def _adapter_config(self, config: Any) -> str:
        config = copy.copy(config)
        config.inference_mode = True
        for field, value in list(vars(config).items()):
            if isinstance(value, set):  # Its order differs between ranks.
                setattr(config, field, sorted(value))
        mapping = {
            "base_model_class": self._class().__name__,
            "parent_library": self._class().__module__,
        }
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)
            return Path(folder, "adapter_config.json").read_text()

    def _config(self) -> str:
        config = copy.deepcopy(self._base.config)
        config.architectures = [self._class().__name__]
        saved = (
            self._tensors[name.removeprefix(self.prefix)] for name in self._base_names.values()
        )
        if dtype := next((each.dtype for each in saved if each.is_floating_point()), None):
            config.dtype = str(dtype).removeprefix("torch.")
        text: str = config.to_json_string()
        return text

    def _class(self) -> type:
        """Without the subclass that FSDP2 makes."""
        kinds = type(self._base).__mro__
        return next(kind for kind in kinds if not kind.__name__.startswith("FSDP"))
