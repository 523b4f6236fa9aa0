"""Lowering to CUDA through the disk cache.

A program's text holds no source positions, so an entry still serves when the program has moved in its file. The entry
stores each position as its place in `_positions`, and a hit takes the positions of the program at hand.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from tilewright.backends.cuda import pipeline
from tilewright.backends.cuda.module import Allocation, CudaModule, CudaOptions, Im2colMode, Launch, TensorMap
from tilewright.errors import Remark, Span
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.ir.pass_runner import is_dumping
from tilewright.ir.printer import text
from tilewright.ir.program import Program
from tilewright.ir.stmt import Assert
from tilewright.ir.visit import walk
from tilewright.runtime import nvrtc
from tilewright.runtime.cache import cached, package_digest

_CLASSES = {each.__name__: each for each in (CudaModule, Launch, TensorMap, Im2colMode, Allocation, Remark, Span)}
_COMPILER = package_digest()  # Read at import, so that it describes the code that this process runs.


def lower(program: Program, options: CudaOptions) -> CudaModule:
    if is_dumping():  # A cache hit would run no pass.
        return pipeline.lower_for_cuda(program, options)
    positions = list(_positions(program))
    places = {span: place for place, span in enumerate(positions)}
    statements = [stmt for kernel in program.kernels for stmt in walk(kernel.body)]
    key = (
        "module",
        _COMPILER,
        text(program),
        repr([symbol.name for symbol in program.symbols]),
        repr((replace(options, irregular=frozenset()), sorted(options.irregular))),
        repr([span and places[span] for span in positions]),  # Which statements share a line.
        repr([buffer.name for kernel in program.kernels for buffer in kernel.buffers]),  # The text's are only ASCII.
        repr([stmt.span for stmt in statements if isinstance(stmt, Assert)]),  # An assertion prints its position.
    )
    entry = cached(key, lambda: _entry(program, options, places))
    module: CudaModule = _decode(json.loads(entry), positions)
    return module


def compiled(
    program: Program, options: CudaOptions, flags: Sequence[str], compiler: str
) -> tuple[CudaModule, nvrtc.Binary]:
    """One job for a worker, files included: a thread waits for the GIL after each system call that it makes itself."""
    module = lower(program, options)
    return module, nvrtc.build(module, flags, compiler)


def _entry(program: Program, options: CudaOptions, places: Mapping[Span | None, int]) -> bytes:
    return json.dumps(_encode(pipeline.lower_for_cuda(program, options), places)).encode()


def _positions(program: Program) -> Iterator[Span | None]:
    yield program.span
    yield from (tensor.span for tensor in program.tensors)
    for kernel in program.kernels:
        yield kernel.span
        yield from (buffer.span for buffer in kernel.buffers)
        yield from (stmt.span for stmt in walk(kernel.body))


def _encode(value: Any, places: Mapping[Span | None, int]) -> Any:
    if isinstance(value, Span) and value in places:
        return {"place": places[value]}
    if isinstance(value, Expr):
        return {"expr": host.to_tree(value)}
    if is_dataclass(value):
        return {type(value).__name__: [_encode(getattr(value, each.name), places) for each in fields(value)]}
    return [_encode(item, places) for item in value] if isinstance(value, tuple | list) else value


def _decode(value: Any, positions: Sequence[Span | None]) -> Any:
    if isinstance(value, dict):
        ((name, content),) = value.items()
        if name == "expr":
            return host.from_tree(content)
        return positions[content] if name == "place" else _CLASSES[name](*_decode(content, positions))
    return tuple(_decode(item, positions) for item in value) if isinstance(value, list) else value
