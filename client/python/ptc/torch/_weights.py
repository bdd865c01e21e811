"""Fills modules from a snapshot of weights alone, as `ptcctl import` makes.

A file's names may lack the module's key, and it has a tied weight under only one of its names. A
pipeline stage may hold only another of them, so ties are gathered from wherever they are known.
"""

import collections
import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ptc._errors import Error
from ptc.torch import _boxes, _exports, _internals
from ptc.torch._exports import Root
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot


class _Weight(NamedTuple):
    """A tensor of a module.

    Attributes:
        name: With the module's key.
        expected: Its own name as the file would have it.
        source: The name to load it from, if one is known.
    """

    root: Root
    name: str
    tensor: torch.Tensor
    expected: str
    source: str | None


def request(snapshot: Snapshot, roots: Sequence[Root], ranks: Ranks) -> Later:
    """Asks for every tensor of the modules. All ranks call it. The result runs after the load."""
    names = _Names(snapshot, roots)
    weights = [weight for root in roots for weight in names.match(root)]
    equals = _find_equal_weights(weights, ranks)
    loaded: dict[str, _Weight] = {}
    copies = []
    for weight in weights:
        if (source := weight.source or equals.get(weight.name)) is None:
            raise _missing(snapshot, weight)
        first = loaded.setdefault(source, weight)
        if first is weight or first.tensor.shape != weight.tensor.shape:
            snapshot.tensor(source, weight.tensor)  # It names a shape that is wrong.
        elif not _share_memory(weight.tensor, first.tensor):
            copies.append((weight.tensor, first.tensor))

    def copy_tied() -> None:
        with torch.no_grad():
            for target, filled in copies:
                target.copy_(filled)

    return copy_tied


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = _internals.local_tensor(one), _internals.local_tensor(other)
    plain = type(one) is type(other) is torch.Tensor
    return plain and one.device == other.device and one.data_ptr() == other.data_ptr()


class _Names:
    """The ties that this rank knows of: from its own modules, their classes, and the job's spec."""

    def __init__(self, snapshot: Snapshot, roots: Sequence[Root]) -> None:
        self._snapshot = snapshot
        self._tied: dict[str, tuple[str, ...]] = {}
        declared = [model.declared_ties() for root in roots for model in root.models()]
        for ties in (_exports.shared_names(roots), *declared):
            for name, first in ties.items():
                group = {first, name, *self._tied.get(first, ()), *self._tied.get(name, ())}
                self._tied |= dict.fromkeys(group, tuple(sorted(group)))

    def match(self, root: Root) -> list[_Weight]:
        """With the module's key or without it, whichever finds more."""
        with_key, without_key = (
            [
                _Weight(root, name, tensor, name.removeprefix(key), self._find(name, key))
                for name, tensor in root.tensors().items()
            ]
            for key in ("", f"{root.key}.")
        )
        return max(with_key, without_key, key=lambda found: sum(bool(w.source) for w in found))

    def _find(self, name: str, dropped_key: str) -> str | None:
        candidates = (
            spelling
            for each in (name, *self._tied.get(name, ()))
            for spelling in self._spellings(each.removeprefix(dropped_key))
        )
        return next((each for each in candidates if each in self._snapshot.saved), None)

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        for tie in self._snapshot.ties:
            yield name.replace(tie.name, tie.to, 1)
            yield name.replace(tie.to, tie.name, 1)


def _find_equal_weights(weights: list[_Weight], ranks: Ranks) -> dict[str, str]:
    """Sources for the weights that have none, where only their values show that they are tied.

    A script that ties weights on different stages must start them equal. So a weight is taken to
    be tied to the one weight of another stage that has the same values now, unless those are all
    one number, or the two are copies of one layer.
    """
    lacking = {tuple(weight.tensor.shape) for weight in weights if weight.source is None}
    shapes = set().union(*ranks.all_gather(lacking))
    if not shapes:
        return {}
    own = [
        (weight.name, weight.source, (weight.root.key, digest))
        for weight in weights
        if tuple(weight.tensor.shape) in shapes and (digest := _digest(weight))
    ]
    everyone = [entry for entries in ranks.all_gather(own) for entry in entries]
    found = collections.defaultdict(set)
    for name, source, values in everyone:
        if source is not None:
            found[values].add((name, source))
    equals: dict[str, set[tuple[str, str]]] = collections.defaultdict(set)
    for name, source, values in everyone:
        if source is None:
            equals[name] |= found[values]

    sources = {}
    for weight in weights:
        if weight.source is None and len({source for _, source in equals[weight.name]}) == 1:
            other, source = min(equals[weight.name])
            layers = re.sub(r"\d+", "", other) == re.sub(r"\d+", "", weight.name)
            if not layers and other not in weight.root.tensors():
                sources[weight.name] = source
                warnings.warn(
                    f"the imported weights lack {weight.expected!r}. It starts out equal to "
                    f"{source!r} of another stage, so it is taken to be tied, and loaded from that",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return sources


def _digest(weight: _Weight) -> str | None:
    """Of this rank's part. None if that has too little in it to tell it from others."""
    digest, varied = hashlib.sha256(str(tuple(weight.tensor.shape)).encode()), False
    for local, offset in _boxes.local_boxes(weight.name, weight.tensor):
        if type(local) is not torch.Tensor or local.is_meta or local.numel() == 0:
            continue
        data = local.cpu().reshape(-1, 1).contiguous().view(torch.uint8)
        varied |= not torch.equal(data, data[:1].expand_as(data))
        digest.update(str(tuple(offset)).encode())
        digest.update(data.numpy().data)
    return digest.hexdigest() if varied else None


def _missing(snapshot: Snapshot, weight: _Weight) -> Error:
    message = f"the snapshot of step {snapshot.step} has no {weight.expected!r}"
    shape = list(weight.tensor.shape)
    if alike := [name for name, saved in snapshot.saved.items() if list(saved.shape) == shape]:
        tie = f'{{"name": "{weight.expected}", "to": "{alike[0] if len(alike) == 1 else "NAME"}"}}'
        message += f'. If it is a tied weight, say so in the job\'s spec: "tied": [{tie}]'
    return Error(message)
