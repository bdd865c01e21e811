"""Decides which children of a saved container a rank gets, and pairs them with its fresh ones."""

import types
from typing import Any

import torch

from ptc._arrays import PerRank
from ptc._errors import Error
from ptc.torch import _containers, _fresh, _outlines, _tensors, _values
from ptc.torch._outlines import Node
from ptc.torch._snapshot import Snapshot

# A child's key, its node, and what the fresh container has there.
Pair = tuple[Any, Node, Any]


def by_names(snapshot: Snapshot, name: str, fresh: object) -> Node:
    """Stands in for an outline, as of version 1: the saved tree is taken to be like `fresh`."""
    if isinstance(fresh, PerRank):
        return {"name": name, "kind": "per_rank"}
    if snapshot.index.names(fresh) and not isinstance(fresh, torch.Tensor):
        return {"name": name, "kind": "kept"}
    if _containers.has_state(fresh):
        state = by_names(snapshot, name, snapshot.index.opener(name, fresh))
        return {"name": name, "kind": "object", "state": state}
    if isinstance(fresh, _containers.Nested):
        return by_names(snapshot, name, fresh.original())
    items = list(_containers.items(fresh))
    if snapshot.has(name) or not items:
        dense = isinstance(fresh, torch.Tensor) and _tensors.is_dense(fresh)
        kind = "tensor" if snapshot.is_tensor(name) or dense else "value"
        return {"name": name, "kind": kind, "fixed": True}
    nodes = [(key, by_names(snapshot, f"{name}.{key}", child)) for key, child in items]
    return {
        "name": name,
        "kind": "branch",
        "type": _containers.family(fresh),
        "empty": None,
        "children": [{"key": key, "node": n, "late": False, "like": None} for key, n in nodes],
        "gone": [],
        "fixed": True,
    }


def plain_container(node: Node) -> object:
    """For a branch whose class the outline does not have."""
    return {"dict": {}, "list": [], "tuple": tuple, "record": types.SimpleNamespace()}[node["type"]]


def pair(snapshot: Snapshot, node: Node, fresh: object, strict: bool, whole: bool) -> list[Pair]:
    """With `strict`, a fresh tensor that the saving script never had is an error."""
    children = node["children"]
    mine = dict(_containers.items(fresh))
    follows = children and all(type(child["key"]) is int and child["like"] for child in children)
    if follows and not snapshot.same_stages and not whole:
        return _by_parameter(snapshot, node, mine)
    if node["type"] in ("list", "tuple"):
        if not (snapshot.same_stages or whole) and node["fixed"]:
            refuse_other_lengths(node["name"], {"": len(children)}, list(mine))
        return [(child["key"], child["node"], mine.get(child["key"])) for child in children]

    # A fresh container with tensors shows which of the saved ones belong on this rank.
    selects = not (snapshot.same_mesh or whole) and _containers.is_branch(fresh)
    pairs = [
        (child["key"], child["node"], mine.get(child["key"]))
        for child in children
        if child["key"] in mine or _belongs_here(snapshot, child, selects)
    ]
    saved = {key for key, _, _ in pairs}
    if len(saved & mine.keys()) < len(mine) and not whole:
        for child in snapshot.index.children(node["name"], fresh):
            if child.key not in saved and child.name not in node["gone"]:
                pairs += _unlisted(snapshot, child.key, child.name, child.value, strict)
    return pairs


def refuse_other_lengths(name: str, saved: dict[str, int], fresh: object) -> None:
    """A list whose length follows the pipeline stage has an item for each layer, or the like."""
    for path, length in _fresh.lengths(fresh).items():
        if saved.get(path, length) != length:
            raise Error(
                f"{name + path!r} has {length} items on this pipeline stage, but {saved[path]} "
                "were saved, by position. Go back to the stages that saved it, or make it a dict "
                "of tensors by layer name"
            )


def _belongs_here(snapshot: Snapshot, child: Node, selects: bool) -> bool:
    if child["like"] and not snapshot.same_stages:
        return any(name in snapshot.index.objects for name in child["like"])
    return not selects or child["late"] or child["node"]["kind"] == "value"


def _unlisted(
    snapshot: Snapshot, key: object, name: str, fresh: object, strict: bool
) -> list[Pair]:
    """For a fresh child that the outline lacks. Another rank of the stage may have saved it."""
    try:
        node = by_names(snapshot, name, fresh)
        if node["kind"] == "per_rank" and name + _values.PER_RANK_SUFFIX not in snapshot.saved:
            raise snapshot.lacks(name)
    except Error:
        has_tensors = isinstance(fresh, torch.Tensor) or _containers.is_branch(fresh)
        if has_tensors and (strict or not snapshot.same_mesh):
            raise
        return []
    return [(key, node, fresh)]


def _by_parameter(snapshot: Snapshot, node: Node, mine: dict[Any, Any]) -> list[Pair]:
    """For a list with a tensor for each parameter: those of this stage's, in its order."""
    saved = {name: child["node"] for child in node["children"] for name in child["like"]}
    # A tied parameter's was saved by each stage that has it, and one of those is enough.
    found = [
        [saved[name] for name in snapshot.index.names(parameter) if name in saved]
        for parameter in snapshot.index.parameters()
    ]
    snapshot.wanted.update(name for some in found for one in some for name in _outlines.names(one))
    nodes = [some[0] for some in found if some]
    if mine and len(mine) != len(nodes):
        raise Error(
            f"{node['name']!r} has {len(mine)} items, but the snapshot has {len(nodes)} for the "
            "parameters of this pipeline stage. Make it a dict, by parameter name"
        )
    return [(at, child, mine.get(at)) for at, child in enumerate(nodes)]
