"""Reads a script's source, to tell whether it may call `optimizer.step()` after a batch that went without.

Up to the second batch, a script that accumulates by hand makes the same calls as one that leaves every step to
DeepSpeed. Only their code differs. In any doubt the answer is yes, which `ScriptStep` checks against what happens.
"""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterator

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Loop = ast.For | ast.While


def callers_may_step_later() -> bool:
    """Call this inside `accelerator.backward`."""
    stack = [
        (frame.f_code, frame.f_globals, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("accelerate", "torch", "zero3_ckpt")
    ]
    running = {code.co_name for code, _, _ in stack}
    for depth, (code, names, line) in enumerate(stack):
        source = "".join(linecache.getlines(code.co_filename, names))
        if not source and depth == 0:
            return True
        try:
            tree = ast.parse(source)
        except SyntaxError:
            return True  # The file has changed since it was imported.
        if _Caller(tree, line, running).may_step_later():
            return True
    return False


class _Caller:
    """One function on the stack, which has reached `line`. `running` has the names of all those functions."""

    def __init__(self, tree: ast.Module, line: int, running: set[str]) -> None:
        self._line = line
        self._running = running
        functions = [node for node in ast.walk(tree) if isinstance(node, _Function)]
        self._unread = [function for function in functions if function.name not in running]
        around = [function for function in functions if _contains(function, line)]
        self._scope = around[-1] if around else tree
        self._loops = [node for node in ast.walk(self._scope) if isinstance(node, _Loop) and _contains(node, line)]

    def may_step_later(self) -> bool:
        first_line = self._loops[0].lineno if self._loops else self._line
        decided = set(self._calls_decided_in_the_first_batch())
        calls = [call for call in _calls(self._scope) if call.lineno >= first_line and call not in decided]
        return any(self._may_step(call) for call in calls if not _contains(call, self._line))

    def _may_step(self, call: ast.Call) -> bool:
        owner, _, name = ast.unparse(call.func).rpartition(".")
        if name in self._running and name != "step":
            return False
        if "step" in name or "optim" in name:
            return "sched" not in (owner + name).lower()
        if any("optim" in ast.unparse(argument).rpartition(".")[2] for argument in (*call.args, *call.keywords)):
            return True
        helpers = [function for function in self._unread if function.name == name]
        self._unread = [function for function in self._unread if function not in helpers]
        return any(self._may_step(inner) for helper in helpers for inner in _calls(helper))

    def _calls_decided_in_the_first_batch(self) -> Iterator[ast.Call]:
        """Those directly under an `if` whose outcome never changes, as in `if not args.deepspeed`."""
        for branch in ast.walk(self._loops[-1] if self._loops else self._scope):
            if isinstance(branch, ast.If) and self._is_fixed(branch):
                for statement in (*branch.body, *branch.orelse):
                    if isinstance(statement, ast.Expr):
                        yield from _calls(statement)

    def _is_fixed(self, branch: ast.If) -> bool:
        if any(isinstance(node, ast.Continue) and node.lineno > self._line for node in ast.walk(self._scope)):
            return False
        if not any(_has_both(node, branch, self._line) for node in ast.walk(self._scope)):
            return False
        test = list(ast.walk(branch.test))
        if any(isinstance(node, ast.BinOp | ast.Call | ast.Subscript) for node in test):
            return False
        if "deepspeed" in ast.unparse(branch.test).lower():
            return True
        if not self._loops:
            return False  # Its arguments may differ in the next batch.
        assigned = {
            _name(node) for node in ast.walk(self._loops[0]) if isinstance(getattr(node, "ctx", None), ast.Store)
        }
        return {"self", *assigned}.isdisjoint(filter(None, map(_name, test)))


def _contains(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _has_both(node: ast.AST, branch: ast.If, line: int) -> bool:
    """Whether the node's body has the `if` beside the statement at this line, so that each batch comes by both."""
    body = getattr(node, "body", None)
    return isinstance(body, list) and branch in body and any(_contains(statement, line) for statement in body)


def _name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _calls(scope: ast.AST) -> Iterator[ast.Call]:
    """It leaves out the functions that are only defined there."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Call):
            yield node
        if not isinstance(node, _Function):
            yield from _calls(node)
