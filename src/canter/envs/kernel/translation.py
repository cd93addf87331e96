"""Rewrites an env's methods as functions that numba takes: `self` becomes a row, and all else a constant."""

import ast
import builtins
import inspect
import math
import pickle
import random
import types
from collections.abc import Callable, Collection
from typing import Any

import numba
import numpy as np

from canter.core.errors import UsageError
from canter.envs.kernel import stand_ins
from canter.envs.kernel.rows import is_state
from canter.envs.kernel.semantics import definition, names_in, parsed

_UNKNOWN = object()
_LIBRARIES = ("numpy", "math", "cmath", "builtins", "operator", "_operator", "numba")
_UNCHECKED = "flat ctypes as_strided carray farray".split()  # They reach memory past numba's bounds checks.
_GENERATOR = "np_random_"


class Translation:
    """Of the functions that `env`'s kernels reach. In them, `self` is a row and the `rebound` arrays.

    An array that a kernel assigns with `=` is held apart from the row until the step ends, in a list of one. So other
    names for the old array and for the new one mean what they do in Python. A first translation finds those.

    Attributes:
        state: the attributes that they use and that a row holds, with an example of each.
        constants: the values of the other attributes that they read, by their paths.
        fingerprint: all that the machine code depends on.
    """

    def __init__(self, env: Any, rebound: Collection[str] = (), flags: Collection[str] = ()) -> None:
        self.env, self.state, self.constants = env, dict[str, Any](), dict[str, Any]()
        self.rebound, self._held, self._flags = set[str](), sorted(rebound), flags
        self.fingerprint: list[Any] = [self._held]
        self.files: set[str] = set()
        self._compiled: dict[Any, Any] = {}

    def kernels(self, has_masks: bool) -> dict[str, Any]:
        """By the names that `machine` has for them."""
        methods = {"RESET": "reset", "STEP": "step"} | ({"MASKS": "action_masks"} if has_masks else {})
        arrays, namespace = [self._in_row("own", field) for field in self._held], dict(stand_ins.NAMES)
        held = [f"own[1][{place}][0].copy()," for place in range(len(arrays))]
        lines = [f"def OPEN(row): own = (row,); return row, ({''.join(f'[{each}],' for each in arrays)})"]
        lines += ["def MASKS(own, generator): return ()", f"def CLOSE(own): held = ({''.join(held)})"]
        lines[-1] += "".join(f"; updated_({array}, held[{place}])" for place, array in enumerate(arrays))
        exec("\n".join(lines), namespace := namespace | {"__name__": __name__})
        made = {name: stand_ins.checked(namespace[name]) for name in ("OPEN", "MASKS", "CLOSE")}
        return made | {
            name: self.compiled(getattr(type(self.env), own), True) for name, own in methods.items()
        }

    def array(self, owner: str, field: str) -> str:
        return (
            f"{owner}[1][{self._held.index(field)}][0]" if field in self._held else self._in_row(owner, field)
        )

    def _in_row(self, owner: str, field: str) -> str:
        """numba has no arrays of bools within a row, so it sees those as bytes."""
        return f"{owner}[0][0][{field!r}][:]" + ".view(bool_)" * (field in self._flags)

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
        self._namespace: dict[str, Any] = {"__name__": __name__, **stand_ins.NAMES}
        self._stores: list[ast.stmt] = []

    def rewritten(self) -> Callable[..., Any]:
        function, code = self._function, self._function.__code__
        tree = definition(function)
        self._locals = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)}
        self._locals |= names_in(tree, ast.Store)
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

    def visit_Assign(self, node: ast.Assign) -> Any:
        """What goes to an attribute is first given a name, and then stored with a check that it fits."""
        self._stores, self._is_update = [], hasattr(node, "is_update")
        return [self.generic_visit(node), *self._stores]

    def visit_Call(self, node: ast.Call) -> Any:
        method, name = self._resolve(node.func), getattr(node.func, "attr", "")
        most = (
            method.nin if isinstance(method, np.ufunc) else 2 if method in (np.round, np.around) else math.inf
        )
        if len(node.args) > most or any(each.arg == "out" for each in node.keywords):
            raise self._refusal(
                node, "gives NumPy an array to write into, which is not checked", "Assign the result."
            )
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
        is_array = np.ndim(example) > 0
        owner = str(self._self)
        held = self._translation.array(owner, field) if is_array else f"{owner}[0][0][{field!r}]"
        if type(node.ctx) is ast.Load:
            return self._expression(held, node)
        name = f"stored_{node.lineno}_{node.col_offset}_{len(self._stores)}"
        if not is_array:
            self._stores += parsed(f"{held} = fitting_({held}, {name})", node)
        elif not self._is_update:
            self._translation.rebound.add(field)
            self._stores += parsed(f"{held} = rebound_({held}, {name})", node)
        return ast.copy_location(ast.Name(name, ast.Store()), node)

    def _constant(self, value: Any, node: ast.expr) -> ast.Name:
        module = getattr(value, "__module__", None) or type(value).__module__
        owner = getattr(value, "__self__", None)
        if isinstance(owner, random.Random | np.random.RandomState | np.random.Generator):
            raise self._refusal(node, "draws from a generator that is not saved", "Use self.np_random.")
        home = value.__name__ if isinstance(value, types.ModuleType) else module
        is_library = home.split(".")[0] in _LIBRARIES
        if stand_in := next((ours for theirs, ours in stand_ins.OF_NUMPY if value is theirs), None):
            self._translation.fingerprint.append(value.__name__)
            value = stand_in
        elif hasattr(value, "py_func") or (inspect.isfunction(value) and not is_library):
            value = self._translation.compiled(value, is_method=False)
        elif callable(value) or isinstance(value, types.ModuleType):
            if not (is_library or hasattr(value, "_fields")) or hasattr(value, "_dispatcher"):
                raise self._refusal(
                    node, f"uses `{ast.unparse(node)}`", "Write what it does as a plain function."
                )
            self._translation.fingerprint.append(
                (module, getattr(value, "__name__", ""), getattr(value, "_fields", ""))
            )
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

    def _expression(self, text: str, place: ast.AST) -> ast.expr:
        return parsed(text, place)[0].value

    def _refusal(self, node: ast.expr, fault: str, remedy: str) -> UsageError:
        place = f"{self._function.__code__.co_filename}:{node.lineno}"
        return UsageError(f"{self._function.__qualname__} ({place}) cannot be compiled: it {fault}. {remedy}")


def _can_freeze(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_freeze, value))
    return not isinstance(value, list | dict | set) and numba.extending.typeof_impl(value, None) is not None
