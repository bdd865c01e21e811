"""Records in a snapshot what `ptcctl export` must know about its modules.

That is which names are one tied weight, and in which files transformers and peft look for a model's
tensors. The daemon never unpickles, so the record is JSON. docs/checkpoints.md has its format.
"""

import hashlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ptc._arrays import Opaque
from ptc.torch import _pretrained

PREFIX = "ptc.export."
_VERSION = 1


class Root(NamedTuple):
    """A module of the user's state.

    Attributes:
        key: Its key in the state.
        plain: Takes what wrappers add out of a name inside the module.
        state: Its state dict.
    """

    key: str
    module: nn.Module
    plain: Callable[[str], str]
    state: Mapping[str, Any]

    def name(self, inner: str) -> str:
        """The snapshot's name for a name inside the module."""
        return f"{self.key}.{self.plain(inner)}"

    def tensors(self) -> dict[str, torch.Tensor]:
        """Those of its state dict, by the snapshot's names."""
        found = self.state.items()
        return {self.name(inner): each for inner, each in found if isinstance(each, torch.Tensor)}

    def models(self) -> Iterator[_pretrained.Model]:
        """The outermost models of transformers and peft inside it."""
        for path, module in _pretrained.outermost(self.module):
            prefix = self.name(f"{path}.x" if path else "x").removesuffix("x")
            yield _pretrained.Model(module, prefix, self.tensors())


# What the last record was made for, and that record. Making one may take some milliseconds.
_last: tuple[object, dict[str, Opaque]] = (None, {})


def record(roots: Sequence[Root]) -> dict[str, Opaque]:
    """The value to save with these modules.

    It is named by its hash, so ranks that have the same modules save it as replicas, and pipeline
    stages that have different ones do not clash.
    """
    global _last
    if not roots:
        return {}
    ties = shared_names(roots)
    key = (ties, [(root.key, weakref.ref(root.module), _shapes(root)) for root in roots])
    if key != _last[0]:
        data = json.dumps(_describe(roots, ties), sort_keys=True).encode()
        name = PREFIX + hashlib.sha256(data).hexdigest()[:16]
        _last = key, {name: Opaque(np.frombuffer(data, np.uint8))}
    return _last[1]


def shared_names(roots: Sequence[Root]) -> dict[str, str]:
    """Each later name of a parameter or a buffer that has several, and its first."""
    first_names: dict[int, str] = {}
    ties = {}
    for root in roots:
        for inner, tensor in itertools.chain(
            root.module.named_parameters(remove_duplicate=False),
            root.module.named_buffers(remove_duplicate=False),
        ):
            name = root.name(inner)
            if (first := first_names.setdefault(id(tensor), name)) != name:
                ties[name] = first
    return ties


def _shapes(root: Root) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in root.state.items()}


def _describe(roots: Sequence[Root], ties: dict[str, str]) -> dict[str, Any]:
    models: dict[str, Any] = {}
    for model in (model for root in roots for model in root.models()):
        # from_pretrained fills in only the names that the model's class declares as tied.
        ties = {name: first for name, first in ties.items() if not name.startswith(model.prefix)}
        ties |= model.declared_ties()
        try:
            layout = model.layout()
        except Exception as error:  # Whatever the library raises, the job's saves must go on.
            layout = {"note": f"the tensors keep their names, so use save_pretrained: {error}"}
        for prefix in model.prefixes():
            known = models.setdefault(prefix, layout)
            # A rank may have several stages of one model.
            for path, names in layout.get("weights", {}).items():
                known.setdefault("weights", {}).setdefault(path, {}).update(names)
    return {"version": _VERSION, "ties": ties, "models": models}
