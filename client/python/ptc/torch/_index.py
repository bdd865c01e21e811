"""What a state has beside its trees: modules, optimizers and their tensors, by name."""

import collections
import enum
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ptc._errors import Error
from ptc.torch import _containers, _internals, _subclasses, _tensors

if TYPE_CHECKING:
    from ptc.torch._fresh import Fresh

# The words that wrappers of modules add to names. DDP's "module" is also a word of users.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Child(NamedTuple):
    """A member of a container. `like` has the names of the parameter or buffer it goes with."""

    key: Any
    name: str
    value: Any
    like: list[str] | None
    is_buffer: bool


def identity(value: object) -> Hashable:
    """Equal for one object, and for tensors that are views of just the same memory."""
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        plain = _subclasses.unwrapped(_internals.local_tensor(value))
        dense = plain is not None and _subclasses.is_plain(plain) and _tensors.is_dense(plain)
        if plain is not None and dense and plain.numel() and not plain.is_meta:
            sharded = value is not _internals.local_tensor(value)
            return plain.device, plain.data_ptr(), plain.shape, plain.stride(), plain.dtype, sharded
    return id(value)


class Index:
    """Built anew for each save or restore. What only rare states need is worked out on demand.

    Attributes:
        fresh: What the state was like before the restore; None where that is unknown.
        objects: Modules, optimizers, parameters and buffers, by every name that they have.
        lists: The names of the lists of modules or of optimizers.
        entries: The other entries of the state, by key.
        optimizers: All that are in the state, also those that are saved as trees.
        mesh: The job's DeviceMesh, if it has one.
        opener: Gives the `state_dict` of an object in a tree.
    """

    def __init__(self, fresh: "Fresh | None" = None, *, pipelined: bool = False) -> None:
        self.fresh = fresh
        self.pipelined = pipelined
        self.objects: dict[str, Any] = {}
        self.lists: set[str] = set()
        self.entries: dict[str, Any] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.mesh: DeviceMesh | None = None
        self.opener: Callable[[str, Any], Any] = self.state_dict
        self._names: dict[int, list[str]] = collections.defaultdict(list)
        # By the key of their module, and then by their name within it.
        self._parameters: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        # The full name by the name within its module. None if that module is not one of `objects`.
        self._buffers: dict[str, str | None] = {}
        self._state_dicts: dict[int, tuple[object, Any]] = {}

    def add(self, name: str, value: object) -> None:
        self.objects[name] = value
        self._names[id(value)].append(name)

    def add_tensors(
        self, key: str, parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]
    ) -> None:
        for name, tensor in (*parameters.items(), *buffers.items()):
            self.add(f"{key}.{name}", tensor)
        self._parameters[key].update(parameters)
        for name in buffers:
            self._buffers.setdefault(name, f"{key}.{name}")

    def names(self, value: object) -> list[str]:
        """All names of one of `objects`, or of a tensor that has the memory of one."""
        if (names := self._names.get(id(value))) or not isinstance(value, torch.Tensor):
            return names or []
        return self._by_memory.get(identity(value), [])

    def name_of(self, value: object) -> str | None:
        return next(iter(self.names(value)), None)

    def state_dict(self, name: str, owner: Any) -> Any:
        """Calls it once, as it may be slow or collective."""
        if id(owner) not in self._state_dicts:
            try:
                self._state_dicts[id(owner)] = owner, owner.state_dict()
            except (AttributeError, TypeError, NotImplementedError) as error:
                raise Error(f"the state_dict of {name!r} fails: {error!r}") from error
            # An average of a model has that model's buffers among its tensors.
            for module in (owner, *getattr(owner, "__dict__", {}).values()):
                if isinstance(module, nn.Module) and not self.names(module):
                    buffers = (_bare(name) for name, _ in module.named_buffers())
                    self._buffers = dict.fromkeys(buffers) | self._buffers
        return self._state_dicts[id(owner)][1]

    def forget(self, owner: object) -> None:
        """After a change to `owner`, so that its `state_dict` is called again."""
        self._state_dicts.pop(id(owner), None)
        vars(self).pop("_trained", None)

    def parameters(self) -> list[torch.Tensor]:
        """Those of all modules, each once."""
        return _unique(p for some in self._parameters.values() for p in some.values())

    def is_trained(self, tensor: object) -> bool:
        """Whether an optimizer updates this very tensor, so that no other can take its place."""
        return identity(tensor) in self._trained

    def followed(self, name: str, tensors: Sequence[object]) -> list[list[str]] | None:
        """If there is a tensor for each parameter of a module, in order: the parameters' names."""
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return None
        shapes = _shapes(tensors)
        # The lists that a script gets from `parameters()`, with and without the frozen ones.
        for run in (*(_unique(some.values()) for some in self._nearest(name)), self.parameters()):
            for chosen in run, [parameter for parameter in run if parameter.requires_grad]:
                if len(chosen) == len(shapes) and _shapes(chosen) == shapes:
                    return [self.names(parameter) for parameter in chosen]
        return None

    def children(self, name: str, container: object) -> list[Child]:
        """A child is named by its key. One that stands for a parameter may take that one's name."""
        items = list(_containers.items(container))
        likes = None
        if all(type(key) is int and key == at for at, (key, _) in enumerate(items)):
            likes = self.followed(name, [value for _, value in items])
        # Positions differ by pipeline stage, and an optimizer's state is named after its tensors.
        renamed = likes and (self.pipelined or any(self.is_trained(value) for _, value in items))
        children, taken, modules = [], set(), self._nearest(name)
        for at, (key, value) in enumerate(items):
            like = likes[at] if likes else self._like(key, modules)
            if like and (renamed or isinstance(key, torch.Tensor)):
                word = like[0]
            else:
                word = f"{key}" if _has_stable_text(key) else f"#{at}"
            while word in taken:  # Such as 1 and "1".
                word += "'"
            taken.add(word)
            is_buffer = isinstance(key, str) and _bare(key) in self._buffers
            children.append(Child(key, f"{name}.{word}", value, like, is_buffer))
        return children

    def walk(self, child: Child, path: tuple[int, ...] = ()) -> Iterator[Child]:
        """`child` and all that has a name under it. An object comes before its `state_dict`."""
        yield child
        name, value = child.name, child.value
        if id(value) in path or id(value) in self._names or isinstance(value, torch.Tensor):
            return
        if _containers.has_state(value):
            inner = [child._replace(value=self.opener(name, value))]
        else:
            inner = self.children(name, value) if _containers.is_branch(value) else []
        for member in inner:
            yield from self.walk(member, (*path, id(value)))

    def walk_entries(self) -> Iterator[Child]:
        for key, value in self.entries.items():
            yield from self.walk(Child(key, key, value, None, False))

    @functools.cached_property
    def tree_names(self) -> dict[Hashable, list[str]]:
        """The names of the tensors in `entries`, by `identity`."""
        names = collections.defaultdict(list)
        for child in self.walk_entries():
            if isinstance(child.value, torch.Tensor):
                names[identity(child.value)].append(child.name)
        return dict(names)

    @functools.cached_property
    def _by_memory(self) -> dict[Hashable, list[str]]:
        tensors = (value for value in self.objects.values() if isinstance(value, torch.Tensor))
        return {identity(tensor): self._names[id(tensor)] for tensor in tensors}

    @functools.cached_property
    def _trained(self) -> set[Hashable]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return {identity(parameter) for group in groups for parameter in group["params"]}

    def _nearest(self, name: str) -> list[dict[str, torch.Tensor]]:
        """Each module's parameters. First those next to `name` in the state, then trained ones."""

        def nearness(key: str) -> tuple[int, bool]:
            shared = os.path.commonprefix([key.split(".")[:-1], name.split(".")])
            return len(shared), any(map(self.is_trained, self._parameters[key].values()))

        keys = list(self._parameters)
        keys = sorted(keys, key=nearness, reverse=True) if len(keys) > 1 else keys
        return [self._parameters[key] for key in keys]

    def _like(self, key: object, modules: list[dict[str, torch.Tensor]]) -> list[str] | None:
        if isinstance(key, torch.Tensor):
            return self.names(key) or None
        for name in (key, _bare(key)) if isinstance(key, str) else ():
            for parameters in modules:
                if name in parameters:
                    return self.names(parameters[name])
            if buffer := self._buffers.get(name):
                return [buffer]
        return None


def _bare(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in (*WRAPPERS, "module"))


def _unique(tensors: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _shapes(tensors: Sequence[Any]) -> list[torch.Size | None]:
    return [
        t.shape if not nn.parameter.is_lazy(t) and _tensors.is_dense(t) else None for t in tensors
    ]


def _has_stable_text(key: object) -> bool:
    """Whether every process prints it alike, and briefly."""
    if isinstance(key, tuple):
        return all(map(_has_stable_text, key))
    return isinstance(key, int | float | enum.Enum | None) or (
        isinstance(key, str) and key.isprintable()
    )
