"""Reads from a function's source what its loops count, and on which conditions they end."""

import ast
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from itertools import takewhile
from types import CodeType
from typing import Any

from ptc.integrations.accelerate._syntax import (
    FUNCTIONS,
    Loop,
    Operands,
    alternatives,
    called,
    compared_for_equality,
    is_operand,
    names_in,
    runs_after_every_step,
)

# A variable, an attribute or an item, as `FUNCTION:EXPRESSION`.
Key = str
Values = dict[Key, Any]

# In place of a value that is no plain number or text, such as a tensor.
OTHER = "other"

_LEAVES = (ast.Break, ast.Return)


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on which the script leaves a loop.

    Attributes:
        equated: The operands that it compares by `==`.
        fresh: Those that are computed anew before each test, and from nothing that is carried on.
        inner: It is tested within the loop over batches.
        plain: It is tested after every step, and leaves only that loop, as the loader's end does.
    """

    where: str
    operands: tuple[Key, ...]
    test: CodeType
    equated: frozenset[Key]
    fresh: frozenset[Key]
    inner: bool
    plain: bool

    def holds(self, values: Mapping[Key, Any]) -> bool:
        names = {f"v{number}": values.get(key, OTHER) for number, key in enumerate(self.operands)}
        try:
            return OTHER not in names.values() and bool(eval(self.test, names))
        except (TypeError, ArithmeticError, LookupError, AttributeError):
            return False

    def depends_on(self, key: Key, values: Mapping[Key, Any]) -> bool:
        """False for a limit that is switched off, as in `if args.debug and step > 10`."""
        if key not in self.operands:
            return False
        others = [values.get(other) for other in self.operands if other != key]
        if key in self.equated and all(others) and -1 not in others:
            return True
        return len({self.holds({**values, key: extreme}) for extreme in (-(2**31), 2**31)}) > 1


@dataclasses.dataclass
class Loops:
    """What the loops around a call do.

    Attributes:
        targets: The variables of the `for` loops, such as the epoch.
        driver: That of the loop over batches.
        sums: What the loops add to.
        counters: Those of them to which the loop over batches adds a constant, and the constant.
        recomputed: What the loop over batches assigns anew.
        reset: What only the loops around it assign anew.
        indices: The index of an `enumerate` of the batches, if it is used, and what is made of it.
        bounded: Where the batches are read through `islice`, or zipped with a `range`.
        uses_ranks: The source mentions `num_processes`.
        uses_sync: It mentions `sync_gradients`.
    """

    targets: set[Key] = dataclasses.field(default_factory=set)
    driver: Key | None = None
    sums: set[Key] = dataclasses.field(default_factory=set)
    counters: dict[Key, int] = dataclasses.field(default_factory=dict)
    recomputed: set[Key] = dataclasses.field(default_factory=set)
    reset: set[Key] = dataclasses.field(default_factory=set)
    indices: set[Key] = dataclasses.field(default_factory=set)
    guards: list[Guard] = dataclasses.field(default_factory=list)
    bounded: str | None = None
    uses_ranks: bool = False
    uses_sync: bool = False


@dataclasses.dataclass
class Scope:
    """One function's part: what to evaluate in its frame, and the variables that its loops set."""

    expressions: dict[Key, CodeType]
    assigned: set[str]


class Reader:
    """Adds what one function's loops do to `loops`."""

    def __init__(self, code: CodeType, loops: Loops) -> None:
        self._code = code
        self._loops = loops
        self._around: list[Loop] = []
        self._batches: Loop | None = None
        self._last_change: dict[Key, int] = {}
        self._fresh: dict[Key, int] = {}
        self.scope = Scope({}, set())

    def read(self, around: list[Loop], innermost: bool) -> None:
        self._around = around
        self._batches = around[-1] if innermost else None
        self.scope.assigned = names_in(around[0], ast.Store)
        for loop in around:
            if isinstance(loop, ast.For):
                self._read_header(loop)
        statements = list(self._statements(around[0], []))
        for statement, parents in statements:
            self._read_assignment(statement, self._batches in parents)
        for statement, parents in statements:
            self._read_fresh(statement, parents)
        for statement, parents in statements:
            self._read_guard(statement, parents)
        for statement, parents in statements:
            self._read_flag(statement, parents)

    def _statements(
        self, node: ast.AST, parents: list[ast.AST]
    ) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
        """Each with those that enclose it. Other loops, as for evaluation, are left out."""
        if isinstance(node, FUNCTIONS) or (isinstance(node, Loop) and node not in self._around):
            return
        yield node, parents
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler):
                yield from self._statements(child, [*parents, node])

    def _read_header(self, loop: ast.For) -> None:
        target, calls = loop.target, called(loop.iter)
        if isinstance(target, ast.Name):
            self._loops.targets.add(self._key(target))
        if loop is not self._batches:
            return
        if isinstance(target, ast.Name):
            self._loops.driver = self._key(target)
        if "islice" in calls or {"zip", "range"} <= calls:
            self._loops.bounded = self._where(loop)
        if "enumerate" in calls and isinstance(target, ast.Tuple):
            index = target.elts[0]
            if isinstance(index, ast.Name) and index.id in names_in(loop, ast.Load):
                self._loops.indices.add(self._key(index))

    def _read_assignment(self, statement: ast.AST, inner: bool) -> None:
        loops = self._loops
        target: ast.expr
        if isinstance(statement, ast.AugAssign):
            target, operator, added = statement.target, statement.op, statement.value
        elif isinstance(statement, ast.Assign):
            target, value = statement.targets[0], statement.value
            if isinstance(value, ast.BinOp) and ast.unparse(value.left) == ast.unparse(target):
                operator, added = value.op, value.right
            else:
                key = self._name(target)
                (loops.recomputed if inner else loops.reset).add(key)
                used = {self._name(ast.Name(name)) for name in names_in(value, ast.Load)}
                if inner and used & loops.indices:
                    loops.indices.add(key)
                return
        else:
            return
        if is_operand(target):
            loops.sums.add(key := self._key(target))
            self._last_change[key] = statement.lineno
            rises = isinstance(operator, ast.Add)
            if inner and rises and isinstance(added, ast.Constant) and type(added.value) is int:
                loops.counters[key] = added.value

    def _read_fresh(self, statement: ast.AST, parents: list[ast.AST]) -> None:
        """As `score = evaluate(model)`, and not `best = max(best, score)`."""
        if not isinstance(statement, ast.Assign) or any(isinstance(p, ast.If) for p in parents):
            return
        used = names_in(statement.value, ast.Load)
        carried = {self._name(ast.Name(name)) for name in used & self.scope.assigned}
        carried -= self._loops.targets | self._fresh.keys()
        if not carried:
            for name in names_in(statement.targets[0], ast.Store):
                if (key := self._name(ast.Name(name))) not in self._loops.sums:
                    self._fresh.setdefault(key, statement.lineno)

    def _read_guard(self, statement: ast.AST, parents: list[ast.AST]) -> None:
        if isinstance(statement, ast.While):
            inner = statement is self._batches
            self._add_guard(ast.UnaryOp(ast.Not(), statement.test), statement, inner, False)
        elif isinstance(statement, ast.If) and isinstance(statement.body[-1], _LEAVES):
            inner = self._batches in parents
            between = takewhile(lambda parent: parent is not self._batches, reversed(parents))
            plain = isinstance(statement.body[0], ast.Break)
            plain &= inner and all(map(runs_after_every_step, between))
            for part in alternatives(statement.test):
                self._add_guard(part, statement, inner, plain)

    def _read_flag(self, statement: ast.AST, parents: list[ast.AST]) -> None:
        """As `done = step >= limit`, or `done = True` under an `if`, where `done` ends a loop."""
        if not isinstance(statement, ast.Assign):
            return
        flag, test = self._name(statement.targets[0]), statement.value
        if not any(guard.operands == (flag,) for guard in self._loops.guards):
            return
        if isinstance(test, ast.Constant) and isinstance(parent := parents[-1], ast.If):
            if statement not in parent.body:
                return
            test = parent.test
        for part in alternatives(test):
            self._add_guard(part, statement, self._batches in parents, False)

    def _add_guard(self, test: ast.expr, statement: ast.stmt, inner: bool, plain: bool) -> None:
        operands = Operands()
        general = ast.Expression(operands.visit(copy.deepcopy(test)))
        if called(general) or not operands.found:  # A call may have effects, so it is not run.
            return
        keys = tuple(map(self._key, operands.found))
        plain &= all(self._last_change.get(key, 0) < statement.lineno for key in keys)
        code = compile(ast.fix_missing_locations(general), "<guard>", "eval")
        equated = frozenset(self._name(node) for node in compared_for_equality(test))
        line = statement.lineno
        fresh = frozenset(key for key in keys if self._fresh.get(key, line) < line)
        guard = Guard(self._where(statement), keys, code, equated, fresh, inner, plain)
        self._loops.guards.append(guard)

    def _name(self, node: ast.expr) -> Key:
        return f"{self._code.co_name}:{ast.unparse(node)}"

    def _key(self, node: ast.expr) -> Key:
        """Also has it observed."""
        self.scope.expressions[self._name(node)] = compile(ast.unparse(node), "<value>", "eval")
        return self._name(node)

    def _where(self, statement: ast.stmt) -> str:
        return f"{self._code.co_filename}:{statement.lineno}"
