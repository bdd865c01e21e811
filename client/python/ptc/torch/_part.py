"""Gathers a rank's part of a snapshot.

A tensor in a tree is named by its path, joined with dots as in DCP. A container with no tensor
inside is one value. The tree's structure goes into the outline.
"""

from collections.abc import Hashable

import torch

from ptc._arrays import Opaque, PerRank
from ptc._errors import Error
from ptc.torch import (
    _boxes,
    _containers,
    _fresh,
    _internals,
    _leaves,
    _outlines,
    _packed,
    _schedulers,
    _subclasses,
    _tensors,
    _values,
)
from ptc.torch._index import Index, identity
from ptc.torch._outlines import Node


class Part(dict[str, object]):
    """This rank's part of a snapshot, as `Job.save` takes it.

    With `own`, another rank saves the same name, perhaps with other bytes. This rank's copy is then
    a per-rank value, for a restart on the same mesh.

    Attributes:
        index: Of the state that is being saved.
        stage: This rank's pipeline stage.
        late, pickled, gone, groups: As in `Outlines`.
        labels: By `identity`, the first node of each object so far, and the object, so that no
            other gets its identity.
    """

    def __init__(self, index: Index | None = None, stage: int = 0) -> None:
        super().__init__()
        self.index = Index() if index is None else index
        self.stage = stage
        self.late: dict[str, str] = {}
        self.pickled: list[str] = []
        self.gone: list[str] = []
        self._trees: dict[str, bytes] = {}
        self.groups: dict[str, object] = {}
        self.labels: dict[Hashable, tuple[str, object]] = {}

    def add(self, name: str, value: object) -> None:
        """Adds a tensor, a value or a tree of them, which `_trees.request` restores."""
        if isinstance(value, torch.Tensor) and _tensors.is_dense(value):
            self.add_tensor(name, value)
        else:
            self.add_tree(name, value, compare=False)

    def add_tree(
        self, name: str, value: object, *, own: bool = False, compare: bool = True
    ) -> None:
        """With `compare`, the tree was in the state at the restore, and `Fresh` has seen it."""
        node = Walk(self, self.index.fresh if compare else None).add(name, value, None, own)
        self._trees[name] = _values.dumps(name, node, self.index.name_of)

    def add_tensor(self, name: str, tensor: torch.Tensor, *, own: bool = False) -> None:
        plain = _subclasses.is_plain(tensor)
        if plain and not own:  # The usual case, of which a save has thousands.
            self.put(name, _tensors.as_stored_shard(name, tensor, tensor.shape, (0,) * tensor.ndim))
            return
        if not plain and _subclasses.is_packed(tensor):
            for key, entry in _packed.entries(name, tensor).items():
                self.put(key, entry)
            return
        shards = [
            _tensors.as_stored_shard(name, _subclasses.elements(local), tensor.shape, offset)
            for local, offset in _boxes.local_boxes(name, tensor)
        ]
        if own and not _internals.is_sharded(tensor):
            self.put(_outlines.own(name), PerRank(shards[0].array))
        elif shards:
            self.put(name, shards[0] if len(shards) == 1 else shards)

    def add_bytes(self, name: str, value: Opaque, *, own: bool = False) -> None:
        self.put(_outlines.own(name) if own else name, PerRank(value) if own else value)

    def add_outline(self, *, own: bool) -> None:
        """Comes after all trees."""
        name = f"{_outlines.PREFIX}{self.stage}"
        outline = {
            "trees": self._trees,
            "late": self.late,
            "pickled": self.pickled,
            "gone": self.gone,
            "groups": self.groups,
        }
        self.add_bytes(name, _values.encode_exactly(name, outline), own=own)

    def put(self, name: str, entry: object) -> None:
        if name in self:
            raise Error(f"two entries of the state are named {name!r}; change one of their keys")
        self[name] = entry


class Walk:
    """Adds one tree to a part. With `shared`, its nodes are the same on all ranks that hold it."""

    def __init__(self, part: Part, fresh: _fresh.Fresh | None, *, shared: bool = False) -> None:
        self._part = part
        self._index = part.index
        self._fresh = fresh
        self._shared = shared
        self._labels = {} if shared else part.labels
        self._path: set[int] = set()

    def add(
        self, name: str, value: object, like: list[str] | None, own: bool, label: str | None = None
    ) -> Node:
        node: Node = {"name": name} if label is None else {"name": name, "label": label}
        label = label or name
        if isinstance(value, int | float | str | bytes | None):
            return node | self._value(name, value, own)
        if name in self._index.lists:
            return node | {"kind": "kept"}
        known = self._index.names(value)
        if known and not isinstance(value, torch.Tensor):
            return node | (
                {"kind": "kept"} if name in known else {"kind": "same", "same": known[0]}
            )
        first = known[0] if known else self._first_label(value, label)
        if first != label and name not in known:
            node["same"] = first
            if id(value) in self._path or _containers.has_state(value):
                return node | {"kind": "same"}
        self._path.add(id(value))
        node |= self._contents(name, value, like, own)
        self._path.discard(id(value))
        return node

    def _first_label(self, value: object, label: str) -> str:
        return self._labels.setdefault(identity(value), (label, value))[0]

    def _contents(self, name: str, value: object, like: list[str] | None, own: bool) -> Node:
        if isinstance(value, torch.Tensor) and _tensors.is_dense(value):
            self._part.add_tensor(name, value, own=own)
            fixed = self._fresh is None or self._fresh.forms.get(name) == _fresh.form(value)
            described = _leaves.describe(name, value, like, self._index)
            return {"kind": "tensor", "fixed": fixed, **described}
        if isinstance(value, PerRank):
            for key, entry in _values.entries(name, value).items():
                self._part.put(key, entry)
            return {"kind": "per_rank"}
        if isinstance(value, torch.Generator):
            encoded = _values.encode(name, value.get_state())
            self._part.add_bytes(name, encoded, own=own or self._is_copy(name))
            return {"kind": "generator", "device": value.device.type}
        if isinstance(value, _containers.Nested):
            value.add_to(self._part, name)
            return {"kind": "kept"}
        if _containers.has_state(value) and self._is_late(name):
            return self._late_object(name, value)
        if schedulers := _schedulers.members(name, value, self._index):
            return self._schedules(name, schedulers)
        if _containers.has_state(value):
            state = self.add(name, self._index.opener(name, value), like, own, f"{name}/state")
            return {"kind": "object", "state": state}
        if _containers.is_branch(value):
            return self._branch(name, value, like, own)
        return self._value(name, value, own)

    def _branch(self, name: str, container: object, like: list[str] | None, own: bool) -> Node:
        children = []
        for child in self._index.children(name, container):
            copy = own or (child.is_buffer and self._is_copy(child.name))
            node = self.add(child.name, child.value, child.like or like, copy)
            late = self._fresh is not None and child.name not in self._fresh.forms
            children.append({"key": child.key, "node": node, "late": late, "like": child.like})
        names = {child["node"]["name"] for child in children}
        before = self._fresh.children.get(name) if self._fresh else None
        return {
            "kind": "branch",
            "type": _containers.family(container),
            "empty": _containers.template(container),
            "children": children,
            "gone": [name for name in before or () if name not in names],
            "fixed": before is not None and len(before) == len(children),
        }

    def _value(self, name: str, value: object, own: bool) -> Node:
        """The bytes under its name let the daemon compare replicas; `exact` keeps the rest."""
        try:
            encoded = _values.encode(name, value, self._index.name_of)
        except _values.TooDeepError:
            encoded = _values.encode_exactly(name, value, self._index.name_of)
            self._part.add_bytes(name, encoded, own=own)
            return {"kind": "value", "cyclic": True}
        self._part.add_bytes(name, encoded, own=own)
        whole = self._shared or _containers.is_flat(value) or isinstance(value, torch.Tensor)
        node: Node = {"kind": "value"} if whole else {"kind": "value", "exact": value}
        if self._fresh is not None and self._fresh.complete and name in self._fresh.lengths:
            node["lengths"] = self._fresh.lengths[name]
        return node

    def _schedules(self, name: str, schedulers: list[object]) -> Node:
        members = _schedulers.describe(name, schedulers, self._index)
        states = [member["state"] for member in members]
        # Each stage has groups of its own.
        checked = f"{name}/stage{self._part.stage}" if self._index.pipelined else name
        self._value(checked, states[0] if len(states) == 1 else states, False)
        return {"kind": "schedules", "members": members, "checked": [checked]}

    def _late_object(self, name: str, value: object) -> Node:
        """A restart will have nothing to call `load_state_dict` on, so it is pickled whole."""
        problem = f"{name!r} has a state_dict, but was not in the state at the restore"
        remedy = "Make it before the restore, even if it is used only later"
        if isinstance(value, torch.optim.Optimizer):
            raise Error(f"{problem}, so a restart could not take it back. {remedy}")
        try:
            encoded = _values.encode_exactly(name, value, self._index.name_of)
        except Error as error:
            cause = error.__cause__ or error
            raise Error(f"{problem}, and cannot be pickled ({cause}). {remedy}") from error
        self._part.add_bytes(name, encoded, own=self._is_copy(name))
        self._part.pickled.append(name)
        return {"kind": "value", "object": True}

    def _is_late(self, name: str) -> bool:
        fresh = self._fresh
        return fresh is not None and name not in fresh.objects

    def _is_copy(self, name: str) -> bool:
        """For what may differ by rank: whether another rank has the plain name."""
        fresh = self._index.fresh
        return fresh is not None and not self._shared and not fresh.is_first(name)
