"""Rewrites an env's methods as functions that numba takes: `self` becomes a row, and all else a constant."""

import ast
import builtins
import inspect
import pickle
import random
import textwrap
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from canter.core.errors import UsageError
from canter.envs.kernel import stand_ins
from canter.envs.kernel.rows import is_state

_UNKNOWN = object()
_LIBRARIES = ("numpy", "math", "cmath", "builtins", "operator", "_operator", "numba")
_UNCHECKED = (
    "flat",
    "ctypes",
    "as_strided",
    "carray",
    "farray",
)  # They reach memory past numba's bounds checks.
_GENERATOR = "np_random_"


class Translation:
    """Of the functions that `env`'s kernels reach.

    Attributes:
        state: the attributes that they use and that a row holds, with an example of each.
        constants: the values of the other attributes that they read, by their paths.
        fingerprint: all that the machine code depends on.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.state, self.constants = env, dict[str, Any](), dict[str, Any]()
        self.fingerprint: list[Any] = []
        self.files: set[str] = set()
        self._compiled: dict[Any, Any] = {}

    def compiled(self, function: Any, is_method: bool) -> Any:
        """A method takes a row and a generator in place of `self`. Compiling itself waits for the first use."""
        function = getattr(function, "kernel", getattr(function, "py_func", function))
        if function not in self._compiled:
            self._compiled[function] = None
            self._compiled[function] = stand_ins.checked(_Rewriter(self, function, is_method).rewritten())
        if self._compiled[function] is None:
            raise UsageError(
                f"{function.__qualname__} calls itself, which a kernel cannot. Write it as a loop."
            )
        return self._compiled[function]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, translation: Translation, function: Any, is_method: bool) -> None:
        self._translation, self._function, self._env = translation, function, translation.env
        code = function.__code__
        cells = dict(
            zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True)
        )
        self._outside = vars(builtins) | function.__globals__ | cells
        self._self = code.co_varnames[0] if is_method else None
        self._namespace: dict[str, Any] = {
            "__name__": __name__,
            "fitting_": stand_ins.fitting,
            "assign_": stand_ins.assign,
        }
        self._stores: list[ast.stmt] = []

    def rewritten(self) -> Callable[..., Any]:
        function, code = self._function, self._function.__code__
        try:
            lines, first = inspect.getsourcelines(code)
            tree: Any = ast.parse("if 1:\n" + textwrap.indent("".join(lines), " ")).body[0].body[0]  # type: ignore[attr-defined]
        except (OSError, SyntaxError):
            tree = None
        if not isinstance(tree, ast.FunctionDef):
            raise UsageError(
                f"To compile {function.__qualname__}, define it with `def`, in a file or a notebook."
            )
        ast.increment_lineno(tree, first - 2)
        self._locals = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)}
        self._locals |= {
            each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store
        }
        self._locals |= {
            each.name for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and each is not tree
        }
        arguments = tree.args
        for argument in *arguments.args, *arguments.kwonlyargs:
            argument.annotation = None
        arguments.args[1:1] = [ast.arg(_GENERATOR)] * bool(self._self)
        arguments.args += arguments.kwonlyargs
        tree.decorator_list, tree.returns, arguments.defaults = [], None, []
        arguments.kwonlyargs, arguments.kw_defaults = [], []
        tree.body = self.visit(ast.Module(tree.body, [])).body
        module = ast.fix_missing_locations(ast.Module([tree], []))
        made: dict[str, Any] = {}
        exec(compile(module, code.co_filename, "exec"), self._namespace, made)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        made[tree.name].__defaults__ = defaults or None
        self._translation.files.add(code.co_filename)
        self._translation.fingerprint += [ast.dump(module), pickle.dumps(defaults)]
        return made[tree.name]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not self._is_own(node.target):
            return self.generic_visit(node)
        name = ast.unparse(node.target)
        steps: Any = self._parsed(f"value_ = {name}; value_ += 0; {name} = value_", node)
        steps[1].op, steps[1].value = node.op, node.value
        return self.visit(ast.Module(steps, [])).body

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(
            ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)
        )

    def visit_Assign(self, node: ast.Assign) -> Any:
        """What goes to an attribute is first given a name, and then stored with a check that it fits."""
        self._stores = []
        return [self.generic_visit(node), *self._stores]

    def visit_Call(self, node: ast.Call) -> Any:
        method, name = self._resolve(node.func), getattr(node.func, "attr", "")
        if method is _UNKNOWN and name == "integers" and len(node.args) == 1:
            node.args[:0] = [self._expression("0", node)] * all(each.arg != "high" for each in node.keywords)
        elif method is _UNKNOWN and name == "choice":
            node.args.insert(0, node.func.value)  # type: ignore[attr-defined]
            node.func = self._named(stand_ins.choice, node.func)
        if not (inspect.ismethod(method) and method.__self__ is self._env):
            return self.generic_visit(node)
        node.args, node.keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        node.args[:0] = [self._expression(name, node) for name in (str(self._self), _GENERATOR)]
        node.func = self._named(self._translation.compiled(method.__func__, is_method=True), node.func)
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id == self._self:
            raise self._refusal(
                node, f"hands on `{node.id}`", "Make the function a method, or pass it the attributes."
            )
        value = self._resolve(node)
        return node if value is _UNKNOWN else self._constant(value, node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr in _UNCHECKED:
            raise self._refusal(
                node, f"uses `{node.attr}`, whose indices cannot be checked", "Index the array itself."
            )
        if self._is_own(node):
            if node.attr == "np_random" and type(node.ctx) is ast.Load:
                return self._expression(_GENERATOR, node)
            if (
                isinstance(found := getattr(type(self._env), node.attr, None), property)
                and type(node.ctx) is ast.Load
            ):
                getter = self._named(self._translation.compiled(found.fget, is_method=True), node)
                return self._expression(f"{getter.id}({self._self}, {_GENERATOR})", node)
            if is_state(value := getattr(self._env, node.attr, None)):
                self._translation.state[node.attr] = value
                return self._field(node.attr, value, node)
        if type(node.ctx) is not ast.Load:
            remedy = (
                "State is an attribute that __init__ or reset sets to a number, an array or a tuple of them."
            )
            raise self._refusal(node, f"sets `{ast.unparse(node)}`", remedy)
        value = self._resolve(node)
        if value is _UNKNOWN:
            return self.generic_visit(node)
        owner, _, path = ast.unparse(node).partition(".")
        if owner == self._self:
            self._translation.constants[path] = value
        return self._constant(value, node)

    def _is_own(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == self._self

    def _resolve(self, node: ast.expr) -> Any:
        """The object that a name or a chain of attributes stands for, if that is settled before the kernel runs."""
        if isinstance(node, ast.Name):
            if node.id == self._self:
                return self._env
            return _UNKNOWN if node.id in self._locals else self._outside.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
            return super(self._outside["__class__"], self._env)
        if not isinstance(node, ast.Attribute) or (owner := self._resolve(node.value)) is _UNKNOWN:
            return _UNKNOWN
        if is_state(owner) or (self._is_own(node.value) and node.value.attr == "np_random"):  # type: ignore[attr-defined]
            return _UNKNOWN
        if isinstance(owner, list | dict | set):
            self._constant(owner, node.value)  # It refuses.
        if owner is random or (owner is np and node.attr == "random"):
            raise self._refusal(
                node, "draws from a global generator, which is not saved", "Use self.np_random."
            )
        if not hasattr(owner, node.attr):
            raise self._refusal(
                node, f"reads `{ast.unparse(node)}`, which does not exist", "Set it in __init__."
            )
        return getattr(owner, node.attr)

    def _field(self, field: str, example: Any, node: ast.Attribute) -> ast.expr:
        if type(example) is tuple:
            members = [self._field(f"{field}[{place}]", member, node) for place, member in enumerate(example)]
            return ast.copy_location(ast.Tuple(members, node.ctx), node)
        held = f"{self._self}[{field!r}]" + "[:]" * bool(np.ndim(example))
        if type(node.ctx) is ast.Load:
            return self._expression(held, node)
        name = f"stored_{node.lineno}_{node.col_offset}_{len(self._stores)}"
        store = f"assign_({held}, {name})" if np.ndim(example) else f"{held} = fitting_({held}, {name})"
        self._stores += self._parsed(store, node)
        return ast.copy_location(ast.Name(name, ast.Store()), node)

    def _constant(self, value: Any, node: ast.expr) -> ast.Name:
        module = getattr(value, "__module__", None) or type(value).__module__
        owner = getattr(value, "__self__", None)
        if isinstance(owner, random.Random | np.random.RandomState | np.random.Generator):
            raise self._refusal(node, "draws from a generator that is not saved", "Use self.np_random.")
        if value is np.clip:
            value = stand_ins.clip
        elif hasattr(value, "py_func") or (
            inspect.isfunction(value) and module.split(".")[0] not in _LIBRARIES
        ):
            value = self._translation.compiled(value, is_method=False)
        elif callable(value) or isinstance(value, types.ModuleType):
            self._translation.fingerprint.append((module, getattr(value, "__name__", None)))
        elif _can_freeze(value):
            self._translation.fingerprint.append(pickle.dumps(value))
        else:
            fault = f"uses `{ast.unparse(node)}`, a {type(value).__name__}"
            raise self._refusal(node, fault, "Make it a number, a NumPy array or a tuple.")
        return self._named(value, node)

    def _named(self, value: Any, node: ast.expr) -> ast.Name:
        name = (
            node.id if isinstance(node, ast.Name) else f"{getattr(node, 'attr', '')}_{len(self._namespace)}_"
        )
        self._namespace[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _parsed(self, text: str, place: ast.AST) -> list[ast.stmt]:
        module = ast.parse(text)
        for node in ast.walk(module):
            ast.copy_location(node, place)
        return module.body

    def _expression(self, text: str, place: ast.AST) -> ast.expr:
        return self._parsed(text, place)[0].value  # type: ignore[attr-defined]

    def _refusal(self, node: ast.expr, fault: str, remedy: str) -> UsageError:
        place = f"{self._function.__code__.co_filename}:{node.lineno}"
        return UsageError(f"{self._function.__qualname__} ({place}) cannot be compiled: it {fault}. {remedy}")


def _can_freeze(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_freeze, value))
    return not isinstance(value, list | dict | set) and numba.extending.typeof_impl(value, None) is not None
