"""Writes into a program what the launcher has checked about the arguments of a call."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.program import Kernel, Program, ordinary_range
from tilewright.ir.simplify import counter, simplify, variable_for
from tilewright.ir.stmt import For, Let, Parallel
from tilewright.ir.visit import relocate, rewriter, substitute, substitute_in, walk


def _facts(program: Program, irregular: Collection[int], aligned: bool) -> dict[Any, Expr]:
    facts: dict[Any, Expr] = {}
    regular = [argument for index, argument in enumerate(program.arguments) if index not in irregular]
    for var in regular:
        if isinstance(var, Var) and (limits := ordinary_range(var)):
            facts[var] = replace(var, low=limits[0], high=limits[1])
    for tensor in (each for each in program.tensors if aligned and each in regular):
        for stride in tensor.strides[:-1]:
            known = facts.get(stride, stride)
            if isinstance(known, Var) and known.divisor % (16 // tensor.dtype.bytes):
                facts[stride] = replace(known, divisor=math.lcm(known.divisor, 16 // tensor.dtype.bytes))
    return facts


def _consequences(kernel: Kernel, given: Mapping[Any, Expr]) -> dict[Any, Expr]:
    """The facts, and the narrower ranges that follow from them for the kernel's own variables."""
    facts = dict(given)
    informed = rewriter(lambda node: facts.get(node, node))
    bindings = Counter(var for stmt in walk(kernel.body) for var in stmt.binds)

    def narrow(var: Var, source: Expr, *, counts: bool) -> None:
        if var.dtype.is_integer and bindings[var] <= 1 and not facts.keys().isdisjoint(source.variables):
            found = (counter if counts else variable_for)(var.name, simplify(informed(source)))
            low, high = max(var.low, found.low), min(var.high, found.high)
            facts[var] = replace(var, low=low, high=high, divisor=math.lcm(var.divisor, found.divisor))

    for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
        narrow(var, extent, counts=True)
    for stmt in walk(kernel.body):
        match stmt:
            case Let(var, source) | For(var, source):
                narrow(var, source, counts=isinstance(stmt, For))
            case Parallel(variables, extents):
                for var, extent in zip(variables, extents, strict=True):
                    narrow(var, extent, counts=True)
    return facts


def assume_regular(program: Program, irregular: Collection[int], *, aligned: bool = True) -> Program:
    """The program for calls in which only the arguments in `irregular` may be so. It takes the same arguments.

    The other integers lie in their `ordinary_range`, which lets ranges prove that index arithmetic does not wrap.
    If `aligned`, the outer run-time strides of the other tensors are multiples of 16 bytes.
    """
    facts = _facts(program, irregular, aligned)
    if not facts:
        return program

    def known_sizes(sizes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(substitute(size, facts) for size in sizes)

    def known(tensor: Buffer) -> Buffer:
        shape, strides = known_sizes(tensor.shape), known_sizes(tensor.strides)
        return replace(tensor, shape=shape, strides=strides, unpacked=tensor.unpacked and known(tensor.unpacked))

    tensors = {tensor: known(tensor) for tensor in program.tensors}
    kernels = []
    for kernel in program.kernels:
        own: dict[Any, Any] = _consequences(kernel, facts)
        body = substitute_in(kernel.body, own)
        for old, new in tensors.items():
            body = relocate(body, old, new)
        blocks = tuple(own.get(var, var) for var in kernel.blocks)
        constants = tuple(tensors[tensor] for tensor in kernel.constants)
        kernels.append(replace(kernel, grid=known_sizes(kernel.grid), blocks=blocks, body=body, constants=constants))
    renamed = {**facts, **tensors}
    roles = {
        role: tuple(renamed.get(each, each) for each in getattr(program, role))
        for role in ("params", "results", "scratch")
    }
    return replace(program, kernels=tuple(kernels), **roles)  # type: ignore[arg-type]
