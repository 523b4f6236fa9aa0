"""A digest of all that the compiler can read of a trace, under which its plans are kept on disk.

It lists what it knows and gives up on anything else, so what it overlooks costs a miss and never a stale plan.
"""

import hashlib
import operator
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.compiler.torch_op import NAMESPACE
from tilewright.graph.codegen.storing import is_keyed, is_storing
from tilewright.graph.frontend import ambient
from tilewright.graph.frontend.fx_graph import Trace
from tilewright.graph.frontend.importer import is_literal
from tilewright.graph.frontend.layers import layer_of
from tilewright.graph.ops import LOWERINGS, PRECONDITIONS
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.ir.size import SymbolicSize, host_expr, resolved
from tilewright.torch_private import OpOverload, decomposition_table, has_storage

_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_PYTORCHS_OWN = ("aten", "prims")


class _Unknown(Exception):
    pass


def fingerprint(trace: Trace, *context: object) -> str | None:
    """`context` is all else that decides the plan. None if code that no key stands for might take part in it."""
    if not (is_storing() and _has_only_keyed_rules()):
        return None
    writer, env = _Writer(), trace.env
    try:
        lines = [writer.node(node) for node in trace.graph.nodes]
        lines += [writer.state(node, name, tensor) for node, (name, tensor) in trace.state.items()]
        lines.append(writer.text((trace.inputs, trace.results, [*trace.updates.items()])))
        lines += [writer.text([x for x in trace.graph.nodes if x in each]) for each in (trace.saved, trace.recomputed)]
        lines.append(writer.text(env and ([*env.sources.items()], env.guards, env.is_wide)))
    except _Unknown:
        return None
    # Attention's decomposition reads the last.
    lines.append(repr((context, ambient.switches(), torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())))
    return hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()


def _has_only_keyed_rules() -> bool:
    decompositions = (rule for op, rule in decomposition_table.items() if getattr(op, "namespace", "") in _PYTORCHS_OWN)
    rules = (*LOWERINGS.values(), *PRECONDITIONS.values(), *decompositions)
    return all(map(is_keyed, rules))


class _Writer:
    """Nodes, storages and tensors are named by the order in which they first appear."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._expressions: dict[Expr, str] = {}

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def node(self, node: fx.Node) -> str:
        target: Any = node.target
        if isinstance(target, OpOverload):  # Another library's operator may be decomposed by that library's code.
            is_ours = target.namespace == NAMESPACE and f"{NAMESPACE}.{target._opname}" in LOWERINGS
            if not (is_ours or target.namespace in _PYTORCHS_OWN):
                raise _Unknown
        elif target is not operator.getitem and node.op not in ("placeholder", "output"):
            raise _Unknown
        name = target if node.op == "call_function" else ""
        parts = node, node.args, [*node.kwargs.items()], node.meta.get("val"), layer_of(node)
        return f"{node.op} {name} {self.text(parts)}"

    def state(self, node: fx.Node, name: str, tensor: Tensor) -> str:
        """Only a literal's elements can enter a plan."""
        content = ""
        if is_literal(node) and not tensor.is_meta:
            elements = tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
            content = hashlib.sha256(elements.view(torch.uint8).numpy().data).hexdigest() if elements.numel() else ""
        form = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return self.text((node, name, self._number(("tensor", id(tensor))), form, content))

    def text(self, value: Any) -> str:
        if value is None or value is Ellipsis or type(value) in _PLAIN:
            return repr(value)
        match value:
            case fx.Node():
                return f"%{self._number(value)}"
            case tuple() | list():
                return f"{type(value).__name__}({','.join(map(self.text, value))})"
            case Tensor() if has_storage(value):
                storage = value.untyped_storage()
                memory = self._number(("storage", storage._cdata)), storage.nbytes(), value.storage_offset()
                return self.text((value.shape, value.stride(), value.dtype, value.device, memory))
            case torch.SymInt() if isinstance(getattr(value.node, "size", None), int | SymbolicSize):
                return self.text(value.node.size)
            case SymbolicSize():
                return self.text(host_expr(resolved(value)))
            case Expr():
                return self._expressions.get(value) or self._expressions.setdefault(value, repr(host.to_tree(value)))
        raise _Unknown
