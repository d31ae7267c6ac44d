"""Reads a script's training loop, for what its calls cannot show.

Up to the second batch, a script that accumulates by hand makes the same calls as one that leaves every step to
DeepSpeed. And one that leaves the clipping to DeepSpeed makes the same calls as one that wants none.
"""

import ast
import linecache
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TypeGuard

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Loop = ast.For | ast.While
_OPTIMIZER_STEP = re.compile(r"opt\w*\.step$", re.IGNORECASE)
_CLIPS = re.compile(r"clip(_?grad|_by|ping|$)|grad\w*clip")  # A CLIP model has that word in its name too.
_READS_AN_ATTRIBUTE = ("getattr", "hasattr", "isinstance")


class Script:
    """The functions on the stack. Make it inside `accelerator.backward`."""

    def __init__(self) -> None:
        frames = [
            (frame, line)
            for frame, line in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("accelerate", "torch", "zero3_ckpt")
        ]
        self._places = [(frame.f_code.co_filename, line) for frame, line in frames]
        # These functions are not to be followed again.
        self._read = {frame.f_code.co_name.lower() for frame, _ in frames} - {"step"}

    def may_step_later(self) -> bool:
        """Whether `optimizer.step()` may follow a batch that went without. In any doubt the answer is yes."""
        if _parse(self._places[0][0]) is None:
            return True
        return any(self._may_step(call) for caller in self._callers() for call in caller.later_calls(self._changing))

    def lacks_an_optimizer_step(self) -> bool:
        """Whether the script's files have none, anywhere."""
        if _parse(self._places[0][0]) is None:
            return False
        calls = (node for tree in self._trees for node in ast.walk(tree) if isinstance(node, ast.Call))
        return not any(_OPTIMIZER_STEP.search(ast.unparse(call.func)) for call in calls)

    def leaves_clipping_to_deepspeed(self) -> bool:
        """Whether it clips under a condition such as `if not args.deepspeed`."""
        nodes = (node for caller in self._callers() for node in ast.walk(caller.scope))
        branches = [node for node in nodes if _asks_for_deepspeed(node)]
        return any(_CLIPS.search(ast.unparse(call.func)) for branch in branches for call in _calls(branch))

    def _callers(self) -> Iterator["_Caller"]:
        for path, line in self._places:
            if (tree := _parse(path)) is not None:
                yield _Caller(tree, line)

    def _may_step(self, call: ast.Call) -> bool:
        owner, _, name = ast.unparse(call.func).lower().rpartition(".")
        if name == "step":
            if call.args:  # An optimizer's takes at most a closure, and a scaler's the optimizer.
                return bool(re.search("opt|closure|lambda", ast.unparse(call).lower()))
            return not re.search(r"sched(uler)?s?\b", owner) or "optim" in owner
        if name in self._read or name.startswith("get_"):
            return False
        if helpers := self._functions.get(name):
            self._read.add(name)
            return any(self._may_step(inner) for helper in helpers for inner in _calls(helper))
        names = map(_name, [*call.args, *(keyword.value for keyword in call.keywords)])
        return "step" in name or any("optim" in word for word in (name, *names))

    @cached_property
    def _trees(self) -> list[ast.Module]:
        """The files on the stack, and the imported ones in their folders that call some `step`."""
        paths = {path for path, _ in self._places if os.path.isfile(path)}
        folders = tuple(os.path.dirname(os.path.abspath(path)) + os.sep for path in paths)
        for module in list(sys.modules.values()):
            path = getattr(module, "__dict__", {}).get("__file__") or ""
            below = [path.removeprefix(folder) for folder in folders if path.startswith(folder)]
            is_the_scripts = any("-packages" not in rest for rest in below) and path.endswith(".py")
            if is_the_scripts and any(".step(" in line for line in linecache.getlines(path)):
                paths.add(path)
        return list(filter(None, map(_parse, paths.union(path for path, _ in self._places))))

    @cached_property
    def _functions(self) -> dict[str, list[_Function]]:
        by_name = defaultdict(list)
        for node in (node for tree in self._trees for node in ast.walk(tree)):
            if isinstance(node, _Function):
                by_name[node.name.lower()].append(node)
        return by_name

    @cached_property
    def _changing(self) -> set[str]:
        """The attributes that may be properties, or that some method assigns."""
        methods = [method for name, alike in self._functions.items() if name != "__init__" for method in alike]
        stores = [node for method in methods for node in ast.walk(method) if _is_store(node)]
        return {*self._functions, *(node.attr for node in stores if isinstance(node, ast.Attribute))}


class _Caller:
    """One function on the stack, which has reached `line`."""

    def __init__(self, tree: ast.Module, line: int) -> None:
        self._line = line
        declarations = [node for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal)]
        self._shared_variables = {name for node in declarations for name in node.names}
        around = [node for node in ast.walk(tree) if isinstance(node, _Function) and self._contains_line(node)]
        self.scope = around[-1] if around else tree
        self._loops = [node for node in ast.walk(self.scope) if isinstance(node, _Loop) and self._contains_line(node)]

    def later_calls(self, changing: set[str]) -> list[ast.Call]:
        """Those that may run for the first time after the first batch."""
        first_line = self._loops[0].lineno if self._loops else self._line
        decided = {call for node in ast.walk(self.scope) for call in self._decided_calls(node, changing)}
        calls = [call for call in _calls(self.scope) if call.lineno >= first_line and call not in decided]
        running = next(filter(self._contains_line, calls), None)
        already_run = set() if running is None else {running, *_calls(running)}  # Its arguments came first.
        return [call for call in calls if call not in already_run]

    def _decided_calls(self, node: ast.AST, changing: set[str]) -> Iterator[ast.Call]:
        """Each batch comes by the `if` statements beside its backward. Some go the same way each time."""
        if _asks_for_deepspeed(node) and not self._contains_line(node):
            yield from _calls(node)
        body = getattr(node, "body", None)
        if isinstance(body, list) and any(map(self._contains_line, body)):
            # A batch ends wherever accelerate synchronizes, so what stands under that test is beside it too.
            at_the_end = [line for branch in body if _asks_for_the_batchs_end(branch) for line in branch.body]
            for branch in [*body, *at_the_end]:
                if isinstance(branch, ast.If) and self._is_fixed(branch, changing):
                    simple = [line for line in (*branch.body, *branch.orelse) if isinstance(line, ast.Expr)]
                    yield from (call for statement in simple for call in _calls(statement))

    def _is_fixed(self, branch: ast.If, changing: set[str]) -> bool:
        if not self._loops or not self._loops[-1].lineno <= branch.lineno <= (self._loops[-1].end_lineno or 0):
            return False
        loop, test = list(ast.walk(self._loops[0])), list(ast.walk(branch.test))
        if any(isinstance(node, ast.Continue) and node.lineno > self._line for node in loop):
            return False
        if any(map(_computes, test)):
            return False
        assigned = {_name(node) for node in loop if _is_store(node)}
        # A container changes through its own methods, and a helper may assign an outer variable.
        assigned |= set(map(_changed_container, loop))
        assigned |= self._shared_variables
        attributes = {node.attr for node in test if isinstance(node, ast.Attribute)}
        return changing.isdisjoint(attributes) and assigned.isdisjoint(filter(None, map(_name, test)))

    def _contains_line(self, node: ast.stmt | ast.expr) -> bool:
        return node.lineno <= self._line <= (node.end_lineno or node.lineno)


def _parse(path: str) -> ast.Module | None:
    try:
        return ast.parse("".join(lines)) if (lines := linecache.getlines(path)) else None
    except SyntaxError:
        return None  # The file has changed since it was imported.


def _asks_for_deepspeed(node: ast.AST) -> TypeGuard[ast.If]:
    if not isinstance(node, ast.If) or any(isinstance(part, ast.BinOp) for part in ast.walk(node.test)):
        return False
    return "deepspeed" in ast.unparse(node.test).lower()


def _asks_for_the_batchs_end(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and _name(node.test) == "sync_gradients"


def _computes(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name(node.func) not in _READS_AN_ATTRIBUTE
    return isinstance(node, ast.BinOp | ast.Subscript)


def _changed_container(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute) and node.attr in ("append", "add", "pop", "popleft", "remove", "clear"):
        return _name(node.value)
    return ""


def _is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _calls(scope: ast.AST) -> Iterator[ast.Call]:
    """It leaves out the functions that are only defined there."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Call):
            yield node
        if not isinstance(node, _Function):
            yield from _calls(node)
