"""Reads a function's source, and spells out the Python in it that numba would take differently without a word."""

import ast
import functools
import inspect
import textwrap
from types import CodeType
from typing import Any

from canter.core.errors import UsageError


def definition(function: Any) -> Any:
    """Its `ast.FunctionDef`, with the line numbers of its file, and with calls of the `stand_ins` where needed."""
    try:
        text, first = _source(function.__code__)
        module: Any = ast.parse("if 1:\n" + textwrap.indent(text, " "))
        tree = module.body[0].body[0]
    except (OSError, SyntaxError):
        tree = None
    if not isinstance(tree, ast.FunctionDef):
        raise UsageError(
            f"To compile {function.__qualname__}, define it with `def`, in a file or a notebook."
        )
    return _Operators().visit(_Unbound(ast.increment_lineno(tree, first - 2)).generic_visit(tree))


@functools.lru_cache(maxsize=256)
def _source(code: CodeType) -> tuple[str, int]:
    lines, first = inspect.getsourcelines(code)
    return "".join(lines), first


def parsed(text: str, place: ast.AST) -> list[Any]:
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body


def names_in(tree: ast.AST, context: type) -> set[str]:
    return {each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and type(each.ctx) is context}


class _Operators(ast.NodeTransformer):
    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """numba tests no shapes when it computes in place, so the result is computed apart and then copied."""
        hoisted: list[ast.stmt] = []

        class Once(ast.NodeTransformer):
            def visit_Call(self, call: ast.Call) -> Any:
                name = f"index_{node.lineno}_{len(hoisted)}_"
                hoisted.extend(parsed(f"{name} = {ast.unparse(call)}", node))
                return ast.Name(name, ast.Load())

        target = ast.unparse(Once().visit(node.target))
        (update,) = parsed(f"{target} = updated_({target}, {target} + 0)", node)
        update.value.args[1].op, update.value.args[1].right, update.is_update = node.op, node.value, True
        return [self.visit(each) for each in (*hoisted, update)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(
            ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)
        )

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        is_power = type(node.op) is ast.Pow and not isinstance(node.right, ast.Constant)
        if not (is_power or type(node.op) is ast.MatMult):
            return node
        call = parsed("power_()" if is_power else "matmul_()", node)[0].value
        call.args = [node.left, node.right]
        return call


class _Unbound(ast.NodeTransformer):
    """numba reads a variable that no branch has set as 0. So each that is first set in a branch gets a flag."""

    def __init__(self, tree: ast.FunctionDef) -> None:
        certain, self._doubtful = (
            {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)},
            set[str](),
        )
        for statement in tree.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                certain |= names_in(statement, ast.Store)
            elif isinstance(statement, ast.If | ast.For | ast.While):
                assignments = (each for each in ast.walk(statement) if isinstance(each, ast.Assign))
                self._doubtful |= {
                    name
                    for each in assignments
                    for target in each.targets
                    for name in names_in(target, ast.Store)
                } - certain
        self._flags = [
            each for name in sorted(self._doubtful) for each in parsed(f"has_{name}_ = False", tree)
        ]

    def generic_visit(self, node: Any) -> Any:
        for part in "body", "orelse":
            if isinstance(getattr(node, part, None), list):
                setattr(
                    node,
                    part,
                    [each for statement in getattr(node, part) for each in self._guarded(statement)],
                )
        if isinstance(node, ast.For):
            node.body[:0] = self._marks(node.target)
        elif isinstance(node, ast.FunctionDef):
            node.body[:0] = self._flags
        return node

    def _guarded(self, statement: Any) -> list[ast.stmt]:
        if isinstance(statement, ast.FunctionDef):
            return [statement]
        head = getattr(statement, "test", None) or getattr(statement, "iter", statement)
        read = names_in(head, ast.Load) | (
            names_in(head, ast.Store) if isinstance(head, ast.AugAssign) else set()
        )
        tests = [
            parsed(f"if not has_{name}_: raise ValueError", head)[0] for name in sorted(read & self._doubtful)
        ]
        return [*tests, self.generic_visit(statement), *self._marks(head)]

    def _marks(self, node: ast.AST) -> list[ast.stmt]:
        return [
            parsed(f"has_{name}_ = True", node)[0]
            for name in sorted(names_in(node, ast.Store) & self._doubtful)
        ]
