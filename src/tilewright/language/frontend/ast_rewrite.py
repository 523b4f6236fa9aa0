"""Rewrites a function so that its names, assignments and control flow go through a `Scope`.

    if c:                       _tw_step0 = _tw_scope0.branch(_tw_scope0.read("c"))
        x = a[i]                if _tw_step0.then():
                                    x = _tw_scope0.assign("x", a[_tw_scope0.read("i")])
                                _tw_step0.otherwise()
                                _tw_step0.end()

The new code keeps the file and lines of the old, so spans, tracebacks and debuggers point at what the user wrote.
"""

import __future__

import ast
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

from tilewright.guards import paused
from tilewright.ir.locks import fork_safe
from tilewright.language.frontend.control import BUILTINS
from tilewright.language.frontend.scope import Scope
from tilewright.language.frontend.source import Namespace, parse

_ENTER, _SCOPE = "_tw_enter", "_tw_scope"
_LEAVES = (ast.Name, ast.Constant, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
Node = TypeVar("Node", bound=ast.AST)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _method(owner: str, method: str, *args: ast.expr | str | bool) -> ast.Call:
    operands = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), operands, [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _arguments(names: Sequence[str] = ()) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _parameters(args: ast.arguments) -> list[ast.arg]:
    return [arg for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg) if arg]


def _stored(target: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _own_nodes(function: ast.FunctionDef) -> list[ast.AST]:
    """The nodes of a function's body, without those inside a node that binds names in a scope of its own."""
    nodes = list(ast.iter_child_nodes(function))
    for node in nodes:
        if not isinstance(node, _LEAVES):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _local_names(function: ast.FunctionDef, nodes: Sequence[ast.AST]) -> dict[str, bool]:
    """The function's own names, and whether only parameters and assignments bind each, so that a scope can track it."""
    names = dict.fromkeys((arg.arg for arg in _parameters(function.args)), True)
    outer: list[str] = []
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()):
                names.setdefault(name, True)
            case ast.Nonlocal(listed):
                outer += listed
            case ast.Global(listed):
                names.update(dict.fromkeys(listed, False))
            case ast.alias(name, other):
                names[other or name.partition(".")[0]] = False
            case _ if isinstance(bound := getattr(node, "name", None) or getattr(node, "rest", None), str):
                names[bound] = False
    return {name: is_tracked for name, is_tracked in names.items() if name not in outer}


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.owners: dict[str, str | None] = {}  # For each visible local name, the scope that tracks it.
        self.scope = ""
        self.parameters: list[str] = []
        self.loops: list[str] = []
        self.declared: list[str] = []
        self.count = itertools.count().__next__

    def visit(self, node: ast.AST) -> Any:
        """Puts whatever is new on the first line of the node that it replaces."""
        if isinstance(node, ast.Constant | ast.expr_context):
            return node
        result = super().visit(node)
        if result is not node and hasattr(node, "lineno"):
            for new in result if isinstance(result, list) else [result]:
                if not hasattr(new, "lineno"):
                    _on_line(new, node)
        return result

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        results = [self.visit(stmt) for stmt in statements]
        return [stmt for result in results for stmt in (result if isinstance(result, list) else [result])]

    def lazy(self, node: ast.expr) -> ast.expr:
        return ast.Lambda(_arguments(), self.visit(node))

    def hiding(self, names: Sequence[str], node: Node) -> Node:
        outer, self.owners = self.owners, {**self.owners, **dict.fromkeys(names)}
        self.generic_visit(node)
        self.owners = outer
        return node

    def bound(self, method: str, name: str, value: ast.expr) -> ast.expr:
        owner = self.owners.get(name)
        return value if owner is None else _method(owner, method, name, value)

    def bindings(self, method: str, *targets: ast.AST) -> list[ast.stmt]:
        """Tells the scope about the names that Python has just assigned."""
        names = (name for target in targets for name in _stored(target))
        return [_on_line(_assign(name, self.bound(method, name, _name(name))), targets[0]) for name in names]

    # ---- Scopes ----

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        nodes = _own_nodes(node)
        if {ast.Yield, ast.YieldFrom} & set(map(type, nodes)):
            return node
        saved = self.owners, self.scope, self.parameters, self.loops
        is_outermost, self.scope = not self.scope, f"{_SCOPE}{self.count()}"
        own = {name: self.scope if is_tracked else None for name, is_tracked in _local_names(node, nodes).items()}
        self.owners, self.loops = {**self.owners, **own}, []
        self.parameters = [arg.arg for arg in _parameters(node.args)] * is_outermost
        start = [_assign(self.scope, ast.Call(_name(_ENTER), [ast.Constant(is_outermost)], []))]
        for arg in _parameters(node.args):
            is_reference = arg.annotation and ast.unparse(arg.annotation).strip("'").split(".")[-1] == "Ref"
            start.append(_assign(arg.arg, self.bound("alias" if is_reference else "define", arg.arg, _name(arg.arg))))
        node.body = [*(_on_line(stmt, node) for stmt in start), *self.block(node.body)]
        self.owners, self.scope, self.parameters, self.loops = saved
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        args, node.args = self.visit(node.args), _arguments()
        self.hiding([arg.arg for arg in _parameters(args)], node).args = args
        return node

    def visit_ListComp(self, node: Any) -> Any:
        first = node.generators[0]
        outer_iterable, first.iter = self.visit(first.iter), ast.Constant(None)
        self.hiding([name for each in node.generators for name in _stored(each.target)], node)
        first.iter = outer_iterable
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    # ---- Expressions ----

    def visit_Name(self, node: ast.Name) -> ast.AST:
        owner = self.owners.get(node.id)
        return _method(owner, "read", node.id) if owner and isinstance(node.ctx, ast.Load) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = _method(self.scope, "place", node.value)
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        node.value = self.bound("assign", node.target.id, self.visit(node.value))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return _method(self.scope, "choose", self.visit(node.test), self.lazy(node.body), self.lazy(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        op, (first, *rest) = type(node.op).__name__.lower(), node.values
        return _method(self.scope, "logical", op, self.visit(first), *map(self.lazy, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _method(self.scope, "negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return self.generic_visit(node)
        chain: list[ast.expr | str] = [self.visit(node.left)]
        for op, right in zip(node.ops, node.comparators, strict=True):
            chain += [type(op).__name__, self.lazy(right)]
        return _method(self.scope, "compare", *chain)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("if_then_else") | ast.Attribute(_, "if_then_else"), [cond, a, b], []) if not any(
                isinstance(arg, ast.Starred) for arg in node.args
            ):
                function = self.visit(node.func)
                return _method(self.scope, "call_lazily", function, self.visit(cond), self.lazy(a), self.lazy(b))
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in BUILTINS:
            node.func = _method(self.scope, "builtin", node.func.id, node.func)
        return node

    # ---- Assignment ----

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        match node.targets:
            case [ast.Name(name)]:
                node.value = self.bound("assign", name, node.value)
                return node
            case [ast.Subscript()]:
                return node
        node.value = _method(self.scope, "snapshot", node.value)
        return [node, *self.bindings("assign", *node.targets)]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or not (owner := self.owners.get(node.target.id)):
            return node
        fetch = _assign(node.target.id, _method(owner, "read", node.target.id))
        return [fetch, node, *self.bindings("assign", node.target)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        annotation = ast.unparse(node.annotation)
        if node.value is not None:
            value = _method(self.scope, "typed", node.value, annotation)
            return self.visit(_on_line(ast.Assign([node.target], value), node))
        if isinstance(node.target, ast.Name) and node.target.id in self.parameters:
            self.declared.append(node.target.id)
            return _assign(node.target.id, _method(self.scope, "declare", node.target.id, annotation))
        return ast.Pass()

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        targets = [item.optional_vars for item in node.items if item.optional_vars]
        node.body[:0] = self.bindings("define", *targets)
        return node

    # ---- Control flow ----

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        step = f"_tw_step{self.count()}"
        return [
            _assign(step, _method(self.scope, "branch", self.visit(node.test))),
            ast.If(_method(step, "then"), self.block(node.body), []),
            ast.If(_method(step, "otherwise"), self.block(node.orelse) or [ast.Pass()], []),
            ast.Expr(_method(step, "end")),
        ]

    def rounds(self, start: ast.expr, target: ast.expr, node: ast.For | ast.While) -> list[ast.stmt]:
        step = f"_tw_step{self.count()}"
        self.loops.append(step)
        body = [*self.bindings("define", target), *self.block(node.body)]
        self.loops.pop()
        end = ast.Expr(_method(step, "end"))
        if not node.orelse:
            return [_assign(step, start), ast.For(target, _name(step), body, []), end]
        # The `else` belongs after the loop has closed, so it waits on a flag.
        finished = f"{step}_finished"
        reached = [ast.Expr(_method(step, "otherwise")), _assign(finished, ast.Constant(True))]
        loop = [_assign(finished, ast.Constant(False)), ast.For(target, _name(step), body, reached), end]
        return [_assign(step, start), *loop, ast.If(_name(finished), self.block(node.orelse), [])]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        return self.rounds(_method(self.scope, "loop", self.visit(node.iter)), node.target, node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        start = _method(self.scope, "repeat", self.lazy(node.test), isinstance(node.test, ast.Constant))
        return self.rounds(start, _on_line(ast.Name("_tw_round", ast.Store()), node), node)

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.AST:
        return ast.If(_method(self.loops[-1], "jump", isinstance(node, ast.Break)), [node], [])

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.Return(_method(self.scope, "leave", self.visit(node.value or ast.Constant(None))))

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = self.lazy(node.msg or ast.Constant(ast.unparse(node.test)))
        return ast.Expr(_method(self.scope, "check", self.visit(node.test), message))


def _on_line(new: Node, old: Any) -> Node:
    place = {"lineno": old.lineno, "end_lineno": old.lineno, "col_offset": old.col_offset}
    vars(new).update(place, end_col_offset=old.end_col_offset if old.end_lineno == old.lineno else old.col_offset)
    return new


@dataclass(frozen=True)
class Rewritten:
    """A function's new code, and the parameters that its body annotates."""

    code: CodeType
    declared: tuple[str, ...]


def _inner_code(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))


def _rewrite(function: FunctionType) -> Rewritten:
    rewriter, node, code = _Rewriter(), parse(function), function.__code__
    rewriter.visit(node)
    # The real function supplies the defaults and the closure; the wrapper only makes the same names free.
    node.name, node.decorator_list, node.returns = "_tw_function", [], None
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for arg in _parameters(node.args):
        arg.annotation = None
    module: Any = ast.parse(f"def _tw_wrapper({', '.join((_ENTER, *code.co_freevars))}): pass")
    module.body[0].body = [node]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    new = _inner_code(_inner_code(compiled)).replace(co_name=code.co_name, co_qualname=code.co_qualname)
    return Rewritten(new, tuple(dict.fromkeys(rewriter.declared)))


# Keyed by identity: code objects compare equal even when their files, or the annotations in their bodies, differ.
_CACHE: dict[int, Rewritten] = {}
_REWRITING = fork_safe(threading.Lock())  # Early releases of Python 3.11 fail if two threads are inside `ast.parse`.


def rewritten(function: FunctionType) -> Rewritten:
    code = function.__code__
    with _REWRITING:
        if id(code) not in _CACHE:
            is_rewritten = _ENTER in code.co_freevars
            _CACHE[id(code)] = Rewritten(code.replace(), ()) if is_rewritten else paused(_rewrite, function)
            weakref.finalize(code, _CACHE.pop, id(code), None)
    return _CACHE[id(code)]


def traceable(namespace: Namespace, *, is_program: bool) -> Callable[..., Any]:
    """The rewritten twin of a function, with the same globals, closure and defaults."""
    function = namespace.function
    code = rewritten(function).code
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_ENTER] = CellType(lambda is_outermost: Scope(namespace, is_program and is_outermost))
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
