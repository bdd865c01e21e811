"""Questions about a script's syntax tree."""

import ast
from typing import Any

Loop = ast.For | ast.While
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def loops_around(source: str, line: int) -> list[Loop]:
    """Within the line's function, the outermost first."""
    try:
        scope: ast.AST = ast.parse(source)
    except SyntaxError:
        return []
    around: list[Loop] = []
    for node in list(ast.walk(scope)):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            if isinstance(node, FUNCTIONS):
                scope, around = node, []
            elif isinstance(node, Loop):
                around.append(node)
    for loop in around:
        if isinstance(loop, ast.For):
            loop.iter = _definition(loop.iter, scope)
    return around


def _definition(node: ast.expr, scope: ast.AST) -> ast.expr:
    """For a variable that holds an `enumerate`, as `bar = tqdm(enumerate(loader))`, its value."""
    if not isinstance(node, ast.Name):
        return node
    found: list[ast.expr] = []
    for one in ast.walk(scope):
        if isinstance(one, ast.Assign) and ast.unparse(one.targets[0]) == node.id:
            found.append(one.value)
        elif isinstance(one, ast.withitem) and getattr(one.optional_vars, "id", None) == node.id:
            found.append(one.context_expr)
    earlier = [value for value in found if value.lineno < node.lineno]
    last = max(earlier, key=lambda value: value.lineno, default=node)
    # An `islice` may be assigned under a flag that is off.
    return last if called(last) & {"enumerate", "islice"} == {"enumerate"} else node


class Operands(ast.NodeTransformer):
    """Replaces the operands of an expression by `v0`, `v1` and so on."""

    def __init__(self) -> None:
        self.found: list[ast.expr] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and is_operand(node):
            self.found.append(node)
            return ast.Name(f"v{len(self.found) - 1}", ast.Load())
        return self.generic_visit(node)


def is_operand(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "len" and all(map(is_operand, node.args))
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_operand(node.value)
    return is_operand(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name


def alternatives(test: ast.expr) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) else [test]


def compared_for_equality(test: ast.expr) -> list[ast.expr]:
    """All parts of both sides of each `==`."""
    comparisons = [node for node in ast.walk(test) if isinstance(node, ast.Compare)]
    equal = [node for node in comparisons if any(isinstance(op, ast.Eq) for op in node.ops)]
    return [part for node in equal for part in ast.walk(node) if isinstance(part, ast.expr)]


def runs_after_every_step(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.test, ast.Attribute) and node.test.attr == "sync_gradients"
    return isinstance(node, ast.With)


def called(tree: ast.AST) -> set[str]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {ast.unparse(call.func).rpartition(".")[2] for call in calls}


def names_in(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}
