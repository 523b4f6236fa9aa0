"""The plans of a decoder, each pinned to the tensors of one store."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.executor.arguments import Call
from tilewright.executor.executable import Sizes
from tilewright.executor.instance import State
from tilewright.graph.engine.engine import Engine
from tilewright.graph.engine.entry import Entry
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend import ambient
from tilewright.integrations.transformers.cache import Store
from tilewright.integrations.transformers.request import Request, Unserved
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size
from tilewright.torch_private import pytree

SHORTEST_CHUNK = 32
HAS_EFFECTS = "its forward changes its own state"


@dataclass(frozen=True)
class Step:
    """A plan that runs with no check, on tensors like those that it was found for."""

    entry: Entry
    residents: State
    sizes: Sizes
    switches: Hashable

    def __call__(self, tensors: Sequence[Tensor], *, for_effects: bool = False) -> list[Tensor]:
        """Its one result is the logits."""
        carried = [part.value for part in self.entry.contract.carried]
        inputs = self.entry.plan.executor.conformed([*tensors, *carried]) if carried else tensors
        for logger, level, message in self.entry.contract.logged:
            logger.log(level, message)
        return self.entry.launch(inputs, self.residents, self.sizes, for_effects=for_effects)

    def output(self, logits: Tensor, request: Request) -> Any:
        """What `forward` returns."""
        _, kind, cache_field, repeated = self.entry.contract.outline.filled([logits])
        leaves = pytree.tree_leaves(request.context) if repeated else []
        return kind(logits=logits, **{cache_field: request.cache}, **{k: leaves[x] for k, x in repeated.items()})


class Shelved:
    """A step between two generations. Checking it again is much quicker than finding it, and it keeps no plan alive."""

    def __init__(self, step: Step) -> None:
        self.entry, self.sizes, self.switches = weakref.ref(step.entry), step.sizes, step.switches


class StepEngine(Engine):
    def pinned(self, tokens: Tensor, positions: Tensor | None, store: Store) -> Step:
        cursor = store.cursor.state if tokens.shape[1] == 1 else []
        state = store.shown, store.start, store.count, store.context, store.tensors, cursor, store.layout
        bound = self._prepare(call := Call.of(self._signature, (tokens, positions, *state), {}))
        steps, count = bound.entry.plan.steps, len(call.tensors)
        given = {view.block for view in steps.inputs[:count]}
        # Steps are padded, and are started before they are asked for.
        if bound.entry.contract.has_effects or steps.updated - given:
            raise Unserved(HAS_EFFECTS)
        bound.entry.plan.executor.read_in_place(range(0 if cursor else count - len(store.inputs), count))
        return Step(bound.entry, bound.residents, bound.sizes, ambient.switches())

    def revived(self, shelved: Shelved) -> Step | None:
        with self._lock:
            entry = shelved.entry()
            if entry is None or entry not in self._entries or shelved.switches != ambient.switches():
                return None
            if not entry.guards.holds():
                return None
            if entry.follow_weights():
                self._release_stale(entry)
                return None
            self._entries.use(entry)
            return Step(entry, entry.residents, shelved.sizes, shelved.switches)

    def _symbolic_shapes(self, call: Call, extents: Extents) -> Sequence[Sequence[Size]]:
        """For the arguments of `Decoder._step`. One sequence has few sizes of chunk, and each gets a plan."""
        env, given, (rows, width) = ShapeEnv(), call.arguments, extents[0]
        first = 1 + (given["positions"] is not None)
        batch = env.symbol("batch", rows, source=(0, 0)) if rows > 1 else rows
        is_cut = rows > 1 and width >= SHORTEST_CHUNK
        tokens = batch, env.symbol("chunk", width, SHORTEST_CHUNK, source=(0, 1)) if is_cut else width
        capacity = env.symbol("capacity", room, source=(first, 1)) if (room := extents[first][1]) > 1 else room
        shapes: list[list[Size]] = [[*each] for each in extents]
        shapes[:first], shapes[first] = [[*each[:-2], *tokens] for each in shapes[:first]], [batch, capacity]
        sources: dict[int, Size] = {}

        def vary_source(number: int, axis: int) -> None:
            """Lengths of an encoder's input that are equal here are taken to be one."""
            if (extent := extents[number][axis]) > 1 and extent not in sources:
                sources[extent] = env.symbol(f"source{len(sources)}", extent, source=(number, axis))
            shapes[number][axis] = sources.get(extent, extent)

        number = len(shapes) - len(given["cached"]) - len(given["cursor"])
        if given["cursor"]:
            shapes[-3:-1] = [batch, 1], [batch, capacity]
        for other in (other for other in range(first + 3, number) if len(shapes[other]) > 1):
            vary_source(other, 1)
            if extents[other][0] == rows:
                shapes[other][0] = batch
            else:
                vary_source(other, 0)
        for kind in given["layout"].kinds():
            shapes[number][0] = batch
            if kind == "own":
                shapes[number][2] = capacity
            elif kind == "cross":
                vary_source(number, 2)
            number += 1
        return shapes

    def is_current(self, step: Step) -> bool:
        with self._lock:
            if not step.entry.guards.holds():
                return False
            step.entry.follow_weights()
            return step.entry.residents is step.residents
