"""Reads from a function's source what its loops count, and on which conditions they end."""

import ast
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from itertools import takewhile
from types import CodeType
from typing import Any

# A variable, an attribute or an item, as `FUNCTION:EXPRESSION`.
Key = str
Values = dict[Key, Any]

# In place of a value that is no plain number, such as a tensor.
OTHER = "other"

_Loop = ast.For | ast.While
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LEAVES = (ast.Break, ast.Return)


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on which the script leaves a loop.

    Attributes:
        inner: It is tested within the loop over batches.
        plain: It is tested after every step, and leaves only that loop, as the loader's end does.
    """

    where: str
    operands: tuple[Key, ...]
    test: CodeType
    equality: bool
    inner: bool
    plain: bool

    def holds(self, values: Mapping[Key, Any]) -> bool:
        names = {f"v{number}": values.get(key, OTHER) for number, key in enumerate(self.operands)}
        try:
            return OTHER not in names.values() and bool(eval(self.test, names))
        except (TypeError, ArithmeticError):
            return False

    def depends_on(self, key: Key, values: Mapping[Key, Any]) -> bool:
        """False for a limit that is switched off, as in `if args.debug and step > 10`."""
        if key not in self.operands:
            return False
        others = [values.get(other) for other in self.operands if other != key]
        if self.equality and all(others):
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


def loops_around(source: str, line: int) -> list[_Loop]:
    """Within the line's function, the outermost first."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    around: list[_Loop] = []
    for node in nodes:
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            if isinstance(node, _FUNCTIONS):
                around = []
            elif isinstance(node, _Loop):
                around.append(node)
    return around


class Reader:
    """Adds what one function's loops do to `loops`."""

    def __init__(self, code: CodeType, loops: Loops) -> None:
        self._code = code
        self._loops = loops
        self._around: list[_Loop] = []
        self._batches: _Loop | None = None
        self._last_change: dict[Key, int] = {}
        self.scope = Scope({}, set())

    def read(self, around: list[_Loop], innermost: bool) -> None:
        self._around = around
        self._batches = around[-1] if innermost else None
        self.scope.assigned = _names(around[0], ast.Store)
        for loop in around:
            if isinstance(loop, ast.For):
                self._read_header(loop)
        statements = list(self._statements(around[0], []))
        for statement, parents in statements:
            self._read_assignment(statement, self._batches in parents)
        for statement, parents in statements:
            self._read_guard(statement, parents)
        for statement, parents in statements:
            self._read_flag(statement, parents)

    def _statements(
        self, node: ast.AST, parents: list[ast.AST]
    ) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
        """Each with those that enclose it. Other loops, as for evaluation, are left out."""
        if isinstance(node, _FUNCTIONS) or (isinstance(node, _Loop) and node not in self._around):
            return
        yield node, parents
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler):
                yield from self._statements(child, [*parents, node])

    def _read_header(self, loop: ast.For) -> None:
        target, calls = loop.target, _called(loop.iter)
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
            if isinstance(index, ast.Name) and index.id in _names(loop, ast.Load):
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
                used = {self._name(ast.Name(name)) for name in _names(value, ast.Load)}
                if inner and used & loops.indices:
                    loops.indices.add(key)
                return
        else:
            return
        if _is_operand(target):
            loops.sums.add(key := self._key(target))
            self._last_change[key] = statement.lineno
            rises = isinstance(operator, ast.Add)
            if inner and rises and isinstance(added, ast.Constant) and type(added.value) is int:
                loops.counters[key] = added.value

    def _read_guard(self, statement: ast.AST, parents: list[ast.AST]) -> None:
        if isinstance(statement, ast.While):
            inner = statement is self._batches
            self._add_guard(ast.UnaryOp(ast.Not(), statement.test), statement, inner, False)
        elif isinstance(statement, ast.If) and isinstance(statement.body[-1], _LEAVES):
            inner = self._batches in parents
            between = takewhile(lambda parent: parent is not self._batches, reversed(parents))
            plain = isinstance(statement.body[0], ast.Break)
            plain &= inner and all(map(_runs_after_every_step, between))
            for part in _alternatives(statement.test):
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
        for part in _alternatives(test):
            self._add_guard(part, statement, self._batches in parents, False)

    def _add_guard(self, test: ast.expr, statement: ast.stmt, inner: bool, plain: bool) -> None:
        operands = _Operands()
        general = ast.Expression(operands.visit(copy.deepcopy(test)))
        if _called(general) or not operands.found:  # A call may have effects, so it is not run.
            return
        keys = tuple(map(self._key, operands.found))
        plain &= all(self._last_change.get(key, 0) < statement.lineno for key in keys)
        code = compile(ast.fix_missing_locations(general), "<guard>", "eval")
        equality = any(isinstance(node, ast.Eq) for node in ast.walk(test))
        self._loops.guards.append(Guard(self._where(statement), keys, code, equality, inner, plain))

    def _name(self, node: ast.expr) -> Key:
        return f"{self._code.co_name}:{ast.unparse(node)}"

    def _key(self, node: ast.expr) -> Key:
        """Also has it observed."""
        self.scope.expressions[self._name(node)] = compile(ast.unparse(node), "<value>", "eval")
        return self._name(node)

    def _where(self, statement: ast.stmt) -> str:
        return f"{self._code.co_filename}:{statement.lineno}"


class _Operands(ast.NodeTransformer):
    """Replaces the operands of an expression by `v0`, `v1` and so on."""

    def __init__(self) -> None:
        self.found: list[ast.expr] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and _is_operand(node):
            self.found.append(node)
            return ast.Name(f"v{len(self.found) - 1}", ast.Load())
        return self.generic_visit(node)


def _is_operand(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "len" and all(map(_is_operand, node.args))
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and _is_operand(node.value)
    return _is_operand(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name


def _alternatives(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else [test]


def _runs_after_every_step(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.test, ast.Attribute) and node.test.attr == "sync_gradients"
    return isinstance(node, ast.With)


def _called(tree: ast.AST) -> set[str]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {ast.unparse(call.func).rpartition(".")[2] for call in calls}


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}
