"""The structure of a saved state, which lets a restore make what a fresh state lacks.

An outline maps the name of each saved tree to its pickled root node. The first rank of pipeline
stage N saves its own as `ptc.outline.N`, and the other ranks as a per-rank value. A node is a dict
of built-in types, with a `kind` and the `name` under which its data is saved:

| `kind`    | Stands for                                   | Other keys                           |
|-----------|----------------------------------------------|--------------------------------------|
| value     | Anything with no tensor to cut               | `exact`: itself, with its order      |
| tensor    | A dense tensor                               | Those of `_leaves.describe`          |
| branch    | A container with tensors or objects inside   | `type`, `empty`, `children`, `gone`  |
| object    | Something with a `state_dict`                | `state`: a node                      |
| schedules | Learning-rate schedulers                     | Those of `_schedulers.describe`      |
| generator | A `torch.Generator`                          | `device`                             |
| per_rank  | A `PerRank`                                  |                                      |
| kept      | A module or optimizer, which restores itself |                                      |
| same      | Only a reference                             |                                      |

`same` names an earlier node, or an object of the state, that was the very same object. An object
and its state have one name, so for this purpose the state has a `label`. `fixed` says that a shape
or length was as in the fresh state. A value may be `cyclic`, or a pickled `object`, and may have
the `lengths` of the fresh one's lists. A child has `key` and `node`; `late` if the fresh state
lacked it; and `like`, the names of the parameter or buffer that it goes with.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptc.torch import _values

Node = dict[str, Any]

PREFIX = "ptc.outline."


def own(name: str) -> str:
    """Where a rank keeps its copy of something that another rank saves as `name`."""
    return f"ptc.own.{name}"


def names(node: Node) -> Iterator[str]:
    """Of the data under `node`."""
    yield node["name"]
    yield from node.get("checked", ())
    if "state" in node:
        yield from names(node["state"])
    for child in node.get("children", ()):
        yield from names(child["node"])


class _Lenient(dict[str, object]):
    """Another stage's outline may have parameters as keys that this stage lacks."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> object:
        return ("absent", name)


class Outlines:
    """The outline that this rank restores from, or on other pipeline stages those of all.

    Attributes:
        late: For each tree that the fresh state lacked, whether it is an "entry" of the state, or
            a module's "buffer" or other "item".
        pickled: The objects with a `state_dict` that the fresh state lacked, and are saved whole.
        gone: The entries, modules, optimizers and items of modules that only the fresh state had.
        groups: For each optimizer, what `_parameters.added_groups` gave.
    """

    def __init__(self, saved: Sequence[Mapping[str, Any]] = (), same_stages: bool = True) -> None:
        self._same_stages = same_stages
        self.groups: list[tuple[str, Any]] = [x for one in saved for x in one["groups"].items()]
        self._trees: list[Mapping[str, bytes]] = [outline["trees"] for outline in saved]
        self.late: dict[str, str] = {k: v for one in saved for k, v in one["late"].items()}
        self.pickled: set[str] = {name for one in saved for name in one["pickled"]}
        trees = dict.fromkeys(name for trees in self._trees for name in trees)
        self._positions = {name: position for position, name in enumerate(trees)}
        self.gone: set[str] = {name for one in saved for name in one["gone"]}

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    def position(self, name: str) -> int:
        """In the order of saving."""
        return self._positions.get(name, len(self._positions))

    def under(self, name: str) -> list[str]:
        """The keys of the trees that are named `name.KEY`."""
        inner = (
            tree.removeprefix(f"{name}.") for tree in self._positions if tree.startswith(f"{name}.")
        )
        return [key for key in inner if "." not in key]

    def find(self, name: str, objects: Mapping[str, object]) -> Node | None:
        found = [trees[name] for trees in self._trees if name in trees]
        known = _Lenient(objects) if found and not self._same_stages else objects
        return _merge([_values.decode(data, known) for data in found]) if found else None


def _merge(nodes: list[Node]) -> Node:
    """One node for those that several stages saved under one name."""
    # A stage that has no tensors there has saved an empty container as a value.
    first = next((node for node in nodes if node["kind"] != "value"), nodes[0])
    alike = [node for node in nodes if node["kind"] == first["kind"]]
    if len(alike) == 1:
        return first
    if first["kind"] == "object":
        return first | {"state": _merge([node["state"] for node in alike])}
    if first["kind"] == "schedules":
        return first | {key: [x for n in alike for x in n[key]] for key in ("members", "checked")}
    if first["kind"] != "branch":
        return first
    children: dict[str, list[Node]] = {}
    for child in (child for node in alike for child in node["children"]):
        children.setdefault(child["node"]["name"], []).append(child)
    joined = [some[0] | {"node": _merge([c["node"] for c in some])} for some in children.values()]
    return first | {"children": joined, "gone": [name for node in alike for name in node["gone"]]}
