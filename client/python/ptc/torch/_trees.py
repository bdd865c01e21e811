"""Restores trees: nested containers of tensors, values and objects with a `state_dict`.

The saved outline gives the structure. The fresh tree gives the tensors to fill and the objects to
load into; whatever it lacks is made.
"""

import functools
import hashlib
from typing import Any

import torch

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import (
    _branches,
    _containers,
    _internals,
    _leaves,
    _outlines,
    _packed,
    _schedulers,
    _values,
    _wrappers,
)
from ptc.torch._index import identity
from ptc.torch._outlines import Node
from ptc.torch._part import Part
from ptc.torch._snapshot import Later, Snapshot

__all__ = ["Part", "Restore", "load_state", "request"]

# Copies of larger tensors, such as an average of the weights, might not fit the device.
_COPIED_BYTES = 1 << 20


def request(snapshot: Snapshot, name: str, value: object) -> Later:
    """Asks for what `Part.add` saved in the place of `value`. Tensors are filled in place."""
    node = snapshot.outlines.find(name, snapshot.index.objects)
    if node is None and isinstance(value, torch.Tensor):
        snapshot.tensor(name, value)
        return lambda: value
    return Restore(snapshot).request(node or _branches.by_names(snapshot, name, value), value)


def load_state(name: str, owner: Any, state: object) -> None:
    try:
        with _wrappers.keeping_containers(owner):
            owner.load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise Error(f"{name!r} does not take its saved state: {error}") from error


class Restore:
    """Restores the nodes of one tree.

    With `in_place`, the tree is the script's own, which may hold on to its containers and tensors.
    Otherwise it is a `state_dict`, which only goes to `load_state_dict`. With `whole`, all of it
    belongs to this rank, whatever the mesh.
    """

    def __init__(self, snapshot: Snapshot, *, in_place: bool = False, whole: bool = False) -> None:
        self._snapshot = snapshot
        self._index = snapshot.index
        self._in_place = in_place
        self._whole = whole

    def tree(self, name: str, fresh: object) -> Later:
        node = self._snapshot.outlines.find(name, self._index.objects)
        return self.request(node or _branches.by_names(self._snapshot, name, fresh), fresh)

    def request(self, node: Node, fresh: Any) -> Later:
        name, kind = node["name"], node["kind"]
        if (same := self._same(node, fresh)) is not None:
            self._snapshot.wanted.update(_outlines.names(node))
            return same
        if isinstance(fresh, _containers.Nested):
            if kind == "kept":
                return fresh.request(self._snapshot, name)  # type: ignore[no-any-return]
            fresh = fresh.original()
        if kind == "kept":
            if not self._index.names(fresh) and name not in self._index.lists:
                raise self._snapshot.lacks(name)
            return lambda: fresh
        # First, as a tree may contain itself.
        later: Later
        label: str = node.get("label") or name
        self._snapshot.restored[label] = lambda: later()
        if isinstance(fresh, PerRank) or kind == "per_rank":
            later = self._per_rank(name, fresh)
        elif kind == "schedules":
            later = self._schedules(node, fresh)
        elif _containers.has_state(fresh) and (node.get("object") or not self._index.names(fresh)):
            later = self._object(node, fresh)
        elif kind == "object":
            later = self.request(node["state"], fresh)
        elif kind == "branch":
            later = self._branch(node, fresh)
        elif kind == "tensor":
            later = self._tensor(node, fresh)
        elif kind == "generator":
            later = self._generator(node, fresh)
        else:
            later = self._value(node, fresh)
        if kind != "branch":
            later = functools.cache(later)
        self._snapshot.restored[label] = later
        return later

    def _same(self, node: Node, fresh: object) -> Later | None:
        """What was one object is one again, unless the fresh one has to be filled."""
        if (name := node.get("same")) is None:
            return None
        if node["kind"] != "same" and not self._is_replaceable(fresh):
            return None
        if name in self._index.objects:
            found = self._index.objects[name]
            plain = "dtype" in node and not node.get("parameter")
            return lambda: _values.detached(found) if plain else found
        if node["kind"] == "same" and name not in self._snapshot.restored:
            raise Error(f"{node['name']!r} was saved as {name!r}, which this rank's state lacks")
        return self._snapshot.restored.get(name)

    def _is_replaceable(self, fresh: object) -> bool:
        if not isinstance(fresh, torch.Tensor):
            has_targets = _containers.is_branch(fresh) or isinstance(fresh, torch.Generator)
            return self._in_place or not has_targets
        filled = identity(fresh) in self._snapshot.filled
        return filled or (self._in_place and not self._index.is_trained(fresh))

    def _object(self, node: Node, owner: Any) -> Later:
        name = node["name"]
        fresh = None if node.get("object") else self._index.opener(name, owner)
        saved = Restore(self._snapshot, whole=self._whole).request(node.get("state", node), fresh)

        def load() -> object:
            state = saved()
            if state is None and node["kind"] != "object":
                return None
            load_state(name, owner, state.state_dict() if node.get("object") else state)
            return owner

        return load

    def _schedules(self, node: Node, fresh: object) -> Later:
        name = node["name"]
        self._snapshot.wanted.update(node["checked"])
        if not (schedulers := _schedulers.members(name, fresh, self._index)):
            first = {"name": name, "kind": "value", "exact": node["members"][0]["state"]}
            return self.request(first, fresh)
        states = _schedulers.states(name, schedulers, node["members"], self._index)

        def load() -> object:
            for scheduler, state in zip(schedulers, states, strict=True):
                load_state(name, scheduler, state)
            return fresh

        return load

    def _branch(self, node: Node, fresh: Any) -> Later:
        family = node["type"]
        matches = _containers.family(fresh) == family
        pairs = _branches.pair(self._snapshot, node, fresh, self._in_place, self._whole)
        laters = [(key, self.request(child, mine)) for key, child, mine in pairs]
        reuse = matches and self._in_place and _containers.is_mutable(fresh)
        if reuse and id(fresh) not in self._snapshot.filled:
            result = self._snapshot.filled[id(fresh)] = fresh
        elif (result := node["empty"]) is None:
            result = _containers.emptied(fresh) if matches else None
        if result is None:
            result = _branches.plain_container(node)
        if family == "tuple":
            return lambda: _containers.new_tuple(result, [later() for _, later in laters])

        def build() -> object:
            # A child that refers back to it finds nothing pending, and gets it as it is.
            pending, laters[:] = list(laters), []
            if pending or not pairs:
                _containers.refill(result, [(key, later()) for key, later in pending])
            return result

        return build

    def _tensor(self, node: Node, fresh: Any) -> Later:
        name, snapshot = node["name"], self._snapshot
        if not isinstance(fresh, torch.Tensor) or torch.nn.parameter.is_lazy(fresh):
            fresh = None
        shape, dtype = snapshot.form(name, node.get("dtype", getattr(fresh, "dtype", None)))
        free = fresh is not None and self._is_free(node, fresh)
        if free and self._must_fill(node, fresh, shape, dtype):
            key = identity(fresh)
            snapshot.filled[key] = fresh
            snapshot.tensor(name, fresh)
            if self._in_place:
                return lambda: fresh
            return lambda: self._apart(snapshot.copies.get(key, fresh))
        if fresh is not None and identity(fresh) in snapshot.filled:
            snapshot.keep_copy(identity(fresh), fresh)
        made = _leaves.allocate(node, shape, dtype, fresh, self._index)
        filled = fill_new(snapshot, name, made)
        if not (free and self._in_place and _leaves.can_become(fresh, made, node)):
            return lambda: _leaves.dress(node, filled())
        snapshot.filled[identity(fresh)] = fresh
        return lambda: _leaves.become(fresh, filled())

    def _apart(self, tensor: torch.Tensor) -> torch.Tensor:
        """A `load_state_dict` may reset its own tensors before it reads the saved ones."""
        small = type(tensor) is torch.Tensor and tensor.nbytes <= _COPIED_BYTES
        shared = tensor.requires_grad or self._index.names(tensor) or self._index.is_trained(tensor)
        return tensor.clone() if small and not shared else tensor

    def _is_free(self, node: Node, fresh: torch.Tensor) -> bool:
        """Whether `fresh` may be written. It may be a stand-in that has another's memory."""
        if identity(fresh) in self._snapshot.filled:
            return "dtype" not in node
        names = self._index.names(fresh) if "dtype" in node else []
        return not names or node["name"] in names or node.get("same") in names

    def _must_fill(
        self, node: Node, fresh: torch.Tensor, shape: list[int], dtype: torch.dtype
    ) -> bool:
        if self._index.is_trained(fresh) or _internals.lists_boxes(fresh):
            return True
        if fresh.layout != torch.strided or fresh.is_nested or fresh.is_quantized:
            return False
        if list(fresh.shape) != shape:
            # The saved one never grew, so the script has changed: the request will say so.
            return self._in_place and node["fixed"] and fresh.numel() > 0
        expanded = any(
            step == 0 and size > 1 for step, size in zip(fresh.stride(), shape, strict=True)
        )
        converts = node["fixed"] and fresh.is_floating_point() and dtype.is_floating_point
        return not expanded and (fresh.dtype == dtype or converts or "dtype" not in node)

    def _generator(self, node: Node, fresh: object) -> Later:
        name, snapshot = node["name"], self._snapshot
        state = snapshot.value(name)
        own = fresh if isinstance(fresh, torch.Generator) else None
        generator = own or torch.Generator(_values.device_for(node["device"]))
        start = self._index.fresh
        if snapshot.same_mesh or start is None or start.seeded_like_first(name):
            return lambda: generator.set_state(state())
        # As for the global generators: ranks that the script seeds apart stay apart.
        seed = hashlib.sha256(generator.get_state().numpy().tobytes() + b"%d" % snapshot.step)
        return lambda: generator.manual_seed(int.from_bytes(seed.digest()[:8], "little") >> 1)

    def _per_rank(self, name: str, fresh: object) -> Later:
        snapshot = self._snapshot
        if name not in snapshot.saved and name + _values.PER_RANK_SUFFIX in snapshot.saved:
            return lambda: fresh
        own = snapshot.value(name)
        if fresh is not None and not isinstance(fresh, PerRank):
            return own
        holder = PerRank(None) if fresh is None else fresh

        def fill() -> object:
            holder.value = own()
            return holder

        return fill

    def _value(self, node: Node, fresh: Any) -> Later:
        self._snapshot.wanted.add(node["name"])
        if not self._snapshot.same_stages:
            _branches.refuse_other_lengths(node["name"], node.get("lengths", {}), fresh)
        exact: Later = functools.partial(node.get, "exact")
        saved = exact if "exact" in node else self._snapshot.value(node["name"])
        if not self._in_place or "cyclic" in node or id(fresh) in self._snapshot.filled:
            return saved
        self._snapshot.filled[id(fresh)] = fresh
        return lambda: _containers.take(fresh, saved())


def fill_new(snapshot: Snapshot, name: str, made: torch.Tensor) -> Later:
    """Fills a plain tensor. The result is a packed one instead if this very shard was saved so."""
    if (saved := snapshot.pieces(name, made)) is None:
        return lambda: made

    def finish() -> torch.Tensor:
        pieces = saved()
        if (piece := _packed.exact_piece(name, made, pieces)) is not None:
            return _leaves.wrap(piece, made)
        _packed.fill(name, made, pieces)
        return made

    return finish
