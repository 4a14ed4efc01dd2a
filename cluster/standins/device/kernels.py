"""Runs a Triton kernel's own source on Python numbers and NumPy arrays, far faster than Triton's interpreter.

It knows the part of the language that bookkeeping kernels use. Integers are 64 bits wide and floats are
doubles, so it suits index arithmetic and greedy sampling, not numerics.
"""

import ast
import ctypes
import inspect
import itertools
import math
import textwrap
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cluster.standins.errors import SimulatorError

_LOWEST = 4096  # address; nothing is mapped below it
_TYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float32",
    "float64",
)
# Kernels follow raw pointers, so each array here spans the whole address space.
_EVERYTHING = (ctypes.c_char * (1 << 56)).from_address(_LOWEST)
_MEMORY: dict[str, Any] = {name: np.frombuffer(memoryview(_EVERYTHING).cast("B"), name) for name in _TYPES}


class Pointer:
    __slots__ = ("index", "memory")
    __array_ufunc__ = None  # so that `offsets + pointer` comes here

    def __init__(self, memory: Any, index: Any) -> None:
        self.memory, self.index = memory, index

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.index + offset)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.index - offset)

    @property
    def dtype(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=self.memory.dtype.name)


def _pointer(address: Any, kind: str) -> Pointer:
    memory = _MEMORY[kind]
    return Pointer(memory, (address - _LOWEST) // memory.itemsize)


def _load(pointer: Pointer, mask: Any = True, other: Any = 0, **_: object) -> Any:
    memory, index = pointer.memory, pointer.index
    if type(mask) is not np.ndarray:
        if type(index) is not np.ndarray:
            return memory.item(index) if mask else other
        mask = np.full(index.shape, mask)
    elif np.shape(index) != mask.shape:
        index, mask = np.broadcast_arrays(index, mask)
    values = np.empty(mask.shape, {"f": np.float64, "b": np.bool_}.get(memory.dtype.kind, np.int64))
    values[...] = other
    values[mask] = memory[index[mask]]
    return values


def _store(pointer: Pointer, values: Any, mask: Any = True, **_: object) -> None:
    memory, index = pointer.memory, pointer.index
    if type(mask) is not np.ndarray:
        if mask:
            memory[index] = values
    elif type(values) is np.ndarray:
        if not np.shape(index) == mask.shape == values.shape:
            index, mask, values = np.broadcast_arrays(index, mask, values)
        memory[index[mask]] = values[mask]
    else:
        memory[np.broadcast_to(index, mask.shape)[mask]] = values


def _cast(value: Any, kind: Any) -> Any:
    if isinstance(kind, tuple):  # from `pointer_type`
        return _pointer(value, kind[0])
    wide = float if kind.startswith("float") else bool if kind == "bool" else int
    return value.astype(wide, copy=False) if type(value) is np.ndarray else wide(value)


def _full(shape: Any, value: Any, dtype: str) -> Any:
    return _cast(np.full(shape, value) if shape else value, dtype)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if np.ndarray in (type(condition), type(yes), type(no)):
        return np.where(condition, yes, no)
    return yes if condition else no


def _max(values: Any, axis: int | None = None, return_indices: bool = False) -> Any:
    return (values.max(axis), values.argmax(axis)) if return_indices else values.max(axis)


def _invert(value: Any) -> Any:
    return not value if type(value) is bool else ~value


def _remainder(left: Any, right: Any) -> Any:
    """As in C, it takes the sign of the left side."""
    return left - _quotient(left, right) * right


def _quotient(left: Any, right: Any) -> Any:
    """As in C, it rounds towards zero."""
    if type(right) is int and right > 0 and (left.min() if type(left) is np.ndarray else left) >= 0:
        return left // right
    return (left - np.fmod(left, right)) // right


class Language(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise SimulatorError(f"a Triton kernel uses tl.{name}, which kvrig's fast kernels lack")


_launch = SimpleNamespace(grid=(), program=())
_LANGUAGE = Language(
    **{name: name for name in _TYPES},
    int1="bool",
    pointer_type=lambda kind: (kind,),
    program_id=lambda axis: _launch.program[axis],
    num_programs=lambda axis: _launch.grid[axis],
    range=lambda *bounds, **_: range(*bounds),
    static_range=range,
    arange=np.arange,
    zeros=lambda shape, dtype: _full(shape, 0, dtype),
    full=_full,
    rand=lambda *_: math.nan,  # greedy sampling draws it, and leaves it unused
    load=_load,
    store=_store,
    cast=_cast,
    where=_where,
    multiple_of=lambda value, _: value,
    cdiv=lambda left, right: -(-left // right),
    maximum=lambda left, right: (
        max(left, right) if type(left) is type(right) is int else np.maximum(left, right)
    ),
    minimum=lambda left, right: (
        min(left, right) if type(left) is type(right) is int else np.minimum(left, right)
    ),
    max=_max,
    min=lambda values, axis=None: values.min(axis),
    sum=lambda values, axis=None: values.sum(axis),
    argmax=lambda values, axis: values.argmax(axis),
    debug_barrier=lambda: None,
)


class _Operators(ast.NodeTransformer):
    """Rewrites what Python's own numbers lack, or do differently."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            return _call(_cast, node.func.value, *node.args)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(_invert, node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        helper = {ast.FloorDiv: _quotient, ast.Mod: _remainder}.get(type(node.op))
        return _call(helper, node.left, node.right) if helper else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.generic_visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()


def _call(function: Callable[..., Any], *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function.__name__, ast.Load()), list(arguments), [])


@cache
def _translated(function: Any) -> Any:
    module = _Operators().visit(ast.parse(textwrap.dedent(inspect.getsource(function))))
    module.body[0].decorator_list = []
    names: dict[str, Any] = {helper.__name__: helper for helper in (_cast, _invert, _quotient, _remainder)}
    for name in function.__code__.co_names:
        if (value := function.__globals__.get(name)) is not None:  # a function that it calls, or a constant
            names[name] = (
                _translated(value.fn) if hasattr(value, "rewriter") else getattr(value, "value", value)
            )
    names |= {"tl": _LANGUAGE, "__name__": __name__}  # an error in it is kvrig's, not the engine's
    exec(compile(ast.fix_missing_locations(module), f"<kernel {function.__name__}>", "exec"), names)
    return names[function.__name__]


def _argument(value: Any) -> Any:
    if hasattr(value, "data_ptr"):
        return _pointer(value.data_ptr(), _kind(value.dtype))
    return value


@cache
def _kind(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def run_kernel(function: Any, grid: tuple[int, ...], *arguments: Any, **keywords: Any) -> None:
    """`function` is the plain Python function under a `triton.jit`."""
    body = _translated(function)
    arguments = tuple(map(_argument, arguments))
    keywords = {
        name: _argument(value) for name, value in keywords.items() if name not in ("num_warps", "num_stages")
    }
    _launch.grid = (*grid, 1, 1)[:3]
    for program in itertools.product(*map(range, _launch.grid)):
        _launch.program = program
        body(*arguments, **keywords)
