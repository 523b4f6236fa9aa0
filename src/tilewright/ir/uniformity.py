"""Which values and branches differ between the threads of a block."""

from tilewright.ir.expr import Buffer, Expr, Extern, Var
from tilewright.ir.program import Kernel
from tilewright.ir.stmt import Atomic, Block, Break, Continue, Evaluate, For, If, Let, Parallel, Stmt, Store, While
from tilewright.ir.visit import subexpressions


class Uniformity:
    """A value varies if it may derive from the thread's number, a parallel variable or an atomic."""

    def __init__(self, kernel: Kernel) -> None:
        self.varying: set[Var | Buffer] = {kernel.thread}
        count = 0
        while count != len(self.varying):
            count = len(self.varying)
            self._visit(kernel.body, divergent=False, in_parallel=False)

    def varies(self, *exprs: Expr) -> bool:
        named = any(not self.varying.isdisjoint(expr.variables | expr.buffers) for expr in exprs)
        return named or any(isinstance(node, Extern) for node in subexpressions(*exprs))

    def diverges(self, stmt: Stmt) -> bool:
        """Whether threads may diverge in this branch or loop."""
        match stmt:
            case If(condition):
                return self.varies(condition)
            case For(_, limit, body) | While(limit, body):
                return self.varies(limit) or self._jumps_apart(body, divergent=False)
        return False

    def _jumps_apart(self, block: Block, divergent: bool) -> bool:
        return any(
            (divergent and isinstance(stmt, Break | Continue))
            or (isinstance(stmt, If) and self._jumps_apart(stmt.body + stmt.orelse, divergent or self.diverges(stmt)))
            for stmt in block
        )

    def _visit(self, block: Block, divergent: bool, in_parallel: bool) -> None:
        for stmt in block:
            match stmt:
                case Let(var, value) if self.varies(value):
                    self.varying.add(var)
                case Evaluate():
                    self.varying.update(buffer for buffer in stmt.outputs if buffer.scope == "local")
                case Atomic():
                    self.varying.update(stmt.binds)
                case Parallel(variables):
                    self.varying.update(variables)
                case Store(buffer) if buffer.scope == "local" or (buffer.scope == "fragment" and not in_parallel):
                    if divergent or in_parallel or self.varies(*stmt.expressions):
                        self.varying.add(buffer)
            for inner in stmt.blocks:
                self._visit(inner, divergent or self.diverges(stmt), in_parallel or isinstance(stmt, Parallel))
