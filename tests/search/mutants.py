"""Measures the search on random mistakes in the engine. `docs/search.md` has the method and the figures.

python -m tests.search.mutants SEED [--count 200] [--scenarios 3000] [--only NUMBER ...]
"""

import argparse
import ast
import copy
import gc
import multiprocessing
import resource
from pathlib import Path
from random import Random
from types import CodeType, FunctionType
from typing import NamedTuple

from cluster.config.file import load_config
from cluster.runtime import fatal
from cluster.search.plan import Planner
from cluster.search.runner import trials

ROOT = Path(__file__).parents[2]
SWAPS = {
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
    ast.In: ast.NotIn, ast.NotIn: ast.In, ast.Is: ast.IsNot, ast.IsNot: ast.Is,
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.FloorDiv: ast.Mult, ast.Mod: ast.FloorDiv,
    ast.And: ast.Or, ast.Or: ast.And,
}  # fmt: skip
OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}


class Mutant(NamedTuple):
    path: Path
    old: ast.AST
    new: ast.AST

    def __str__(self):
        before, after = (" ".join(ast.unparse(node).split())[:120] for node in (self.old, self.new))
        change = f"delete `{before}`" if isinstance(self.new, ast.If) else f"`{before}` -> `{after}`"
        return f"{self.path.relative_to(ROOT)}:{self.old.lineno} {change}"


def changed(node, **fields):
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def mistakes(node):
    """Each is a pair: a node, and what takes its place."""
    match node:
        case ast.Compare(ops=[op, *rest]):
            yield node, changed(node, ops=[SWAPS[type(op)](), *rest])
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in SWAPS:
            yield node, changed(node, op=SWAPS[type(op)]())
        case ast.UnaryOp(op=ast.Not() | ast.USub()):
            yield node, node.operand
        case ast.Constant(value=bool(value)):
            yield node, ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from [(node, ast.Constant(value + 1)), (node, ast.Constant(value - 1))]
        case ast.Call(func=ast.Name(id=name)) if name in OPPOSITES:
            yield node, changed(node, func=ast.Name(OPPOSITES[name], ast.Load()))
        case ast.If(test=test) | ast.IfExp(test=test):
            yield from [(test, ast.Constant(True)), (test, ast.Constant(False))]
    if isinstance(node, ast.BoolOp):
        for dropped in node.values:
            kept = [value for value in node.values if value is not dropped]
            yield node, changed(node, values=kept) if kept[1:] else kept[0]
    stores = isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name | ast.Tuple)
    calls = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    if stores or calls or isinstance(node, ast.AugAssign | ast.Delete | ast.Break | ast.Continue):
        yield node, ast.If(ast.Constant(False), [node], [])


def statements_and_expressions(node, in_function=False):
    """Those of function bodies, less assertions, messages and annotations."""
    if in_function:
        yield node
    for name, value in ast.iter_fields(node):
        inside = in_function or (isinstance(node, ast.FunctionDef) and name == "body")
        for child in value if isinstance(value, list) else [value]:
            skipped = name == "annotation" or isinstance(child, ast.Assert | ast.JoinedStr | ast.pattern)
            if isinstance(child, ast.AST) and not skipped:
                yield from statements_and_expressions(child, inside)


def sources():
    folders = ("cluster/engine", "prefill", "decode")
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {path: ast.parse(path.read_text()) for path in paths if path.name != "bugs.py"}


def all_mutants(trees):
    return [
        Mutant(path, *pair)
        for path, tree in trees.items()
        for node in statements_and_expressions(tree)
        for pair in mistakes(node)
    ]


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def apply(mutant, tree):
    """Gives the functions that are already loaded their mutated code."""

    class Swap(ast.NodeTransformer):
        def visit(self, node):
            return ast.copy_location(mutant.new, node) if node is mutant.old else self.generic_visit(node)

    module = compile(ast.fix_missing_locations(Swap().visit(tree)), str(mutant.path), "exec")
    new = {(code.co_qualname, code.co_firstlineno): code for code in codes(module)}
    loaded = [each for each in gc.get_objects() if isinstance(each, FunctionType)]
    functions = [
        f for f in loaded if f.__code__.co_filename == str(mutant.path) and "<" not in f.__qualname__
    ]
    assert functions, f"{mutant.path} is not the code that runs"
    for function in functions:
        function.__code__ = new[function.__code__.co_qualname, function.__code__.co_firstlineno]


def search(scenarios):
    """The hunt that a user would run, up to its first finding."""
    tried = 0
    try:
        for tried, (_, trial) in enumerate(trials(Planner(load_config("everything")), scenarios, 1, None), 1):
            if trial.finding:
                return f"found {tried} {trial.finding}"
    except Exception as error:
        return f"raised {tried + 1} {type(error).__name__}"
    return f"survived {tried}"


def outcome(mutant, tree, scenarios):
    def child():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30 + scenarios // 10,) * 2)
        fatal.STUCK_S = 0.5
        apply(mutant, tree)
        sender.send(search(scenarios))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else f"died with status {process.exitcode}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", type=int, help="picks the mutants; the hunt's seed is always 0")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--scenarios", type=int, default=3000)
    parser.add_argument("--only", type=int, nargs="*", help="these of the sample, by number")
    options = parser.parse_args()
    assert search(20) == "survived 20"  # which also loads every module
    trees = sources()
    mutants = all_mutants(trees)
    print(f"{options.count} of {len(mutants)} mutants")
    for number, mutant in enumerate(Random(options.seed).sample(mutants, options.count)):
        if options.only is None or number in options.only:
            print(number, outcome(mutant, trees[mutant.path], options.scenarios), "|", mutant, flush=True)


if __name__ == "__main__":
    main()
