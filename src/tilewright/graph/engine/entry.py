"""A plan, with all that ties it to the Python that it was traced from."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Argument, Call, Returned, parts_of
from tilewright.executor.boundary import Footprint, OverlapError, refuse_overlap
from tilewright.executor.executable import Sizes, leaves
from tilewright.executor.instance import State
from tilewright.executor.replay import Replayer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.frontend.capture import Capture
from tilewright.guards import Binding, Part
from tilewright.torch_private import DisableAutocast

_GONE = torch.empty(0, device="meta")
_STEP_BYTES, _PART_BYTES = 4000, 500  # Roughly what the host keeps for a launch, and for an object that is guarded.


class Entry:
    """`key` stands for the arguments and PyTorch's switches. The engine's lock guards `match` and `release`.

    `shapes` are the only ones that it serves, or None if it has symbolic sizes. Entries of one `region` serve alike.
    `orders` are those of the call that was traced. One that was built ahead `is_met` once a call has come for it.
    """

    def __init__(self, key: Hashable, orders: Hashable, plan: Plan, captured: Capture, replayer: Replayer) -> None:
        self.orders, self.is_met = orders, False
        self.key, self.plan, self.contract, self.replayer = key, plan, captured.contract, replayer
        self.guards, steps = captured.contract.guards, plan.steps
        self._weights = {
            block: captured.weights[id(x)] for block, x in steps.given.items() if id(x) in captured.weights
        }
        self.updated = [view.block in steps.updated for view in steps.inputs]
        given = len(steps.inputs) - len(self.contract.carried)
        shapes = tuple(view.shape for view in steps.inputs[:given])
        self.shapes, self.region = None if steps.symbols else shapes, (shapes, steps.guards, orders)
        # The guards hold these to their forms.
        self._carried = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in steps.inputs[given:]]
        self.bytes = sum(each.nbytes for each in plan.kept.values())
        self.bytes += _STEP_BYTES * sum(1 for _ in leaves(steps.run)) + _PART_BYTES * self.guards.count
        self._generation: int | None = None
        self._tensors: list[Tensor] = []
        self._addresses: list[int] | None = None
        self.residents: State = {}
        self.footprints: list[Footprint] = []
        self._is_set_up = False

    def twin(self, key: Hashable, replaced: Mapping[int, object]) -> "Entry | None":
        """For another module, which its guards have yet to match. See `Guards.twin`."""
        contract = self.contract
        keeps_parts = contract.outline.has_parts or any(isinstance(x.base, Part) for x in contract.sources or ())
        if contract.has_effects or keeps_parts or (twinned := self.guards.twin(replaced)) is None:
            return None
        found, (guards, parts) = copy.copy(self), twinned
        carried, shared = [parts[x] for x in contract.carried], [x and parts[x] for x in contract.shared]
        found.key, found.is_met, found.plan, found.guards = key, False, self.plan.twin(), guards
        found.contract = replace(contract, guards=guards, carried=carried, shared=shared)
        found._weights = {block: parts[part] for block, part in self._weights.items()}
        found._drop_weights()
        return found

    def sizes_for(self, tensors: Sequence[Tensor]) -> Sizes | None:
        return self.plan.serves([*tensors, *self._carried] if self._carried else tensors)

    def match(self, call: Call, objects: Sequence[Any], sizes: Sizes) -> Binding | None:
        """For a call that has this entry's key."""
        if not self.contract.fits_layouts(tensors := call.tensors, sizes):
            return None
        if (binding := self.guards.match(objects)) is not None:
            for tensor, part in zip(tensors, self.contract.shared, strict=True):
                if self.guards.find(tensor) if part is None else binding.get(part, part.value) is not tensor:
                    return None
        return binding

    def follow_weights(self) -> bool:
        """Reads the weights where they lie now, and says whether any has moved."""
        if self._generation != self.guards.generation:
            self._generation, tensors = self.guards.generation, [part.value for part in self._weights.values()]
            if list(map(id, tensors)) != list(map(id, self._tensors)):
                self._tensors, self._addresses = tensors, None
                self.plan.steps.given.update(zip(self._weights, tensors, strict=True))
        if (addresses := list(map(Tensor.data_ptr, self._tensors))) == self._addresses:
            return False
        if self._is_set_up:
            self.forget_graphs()
        self._addresses = None  # If any of this fails, the next call does it all again.
        self.plan.follow_alignment()
        self.residents = self.plan.residents()
        if updated := self.plan.steps.updated:
            self.footprints = [Footprint.of(self.residents[block], block in updated) for block in self._weights]
        self._is_set_up = self._is_set_up or self.plan.set_up()
        self._addresses = addresses if self._is_set_up else None
        return True

    def holds_only(self, other: "Entry") -> bool:
        """Whether every tensor that this keeps alive is still in the state that `other` has just matched."""
        held = (*self._tensors, *(part.value for part in self.guards.tensors))
        return all(tensor is None or other.guards.find(tensor) for tensor in held)

    def forget_graphs(self) -> None:
        self.replayer.forget(self.plan.executor)

    def release(self) -> None:
        """Lets go of the weights, but stays ready for their return."""
        self.forget_graphs()
        self.guards.release()
        self._drop_weights()

    def _drop_weights(self) -> None:
        self.plan.steps.given.update(dict.fromkeys(self._weights, _GONE))
        self._generation, self._tensors, self._addresses, self.residents, self.footprints = None, [], None, {}, []

    def launch(self, inputs: Sequence[Tensor], residents: State, sizes: Sizes, *, for_effects: bool) -> list[Tensor]:
        """The inputs must have these sizes, and lie as the plan expects."""
        return self.plan.executor.run(inputs, residents, self.replayer, sizes, for_effects=for_effects)


class BoundCall:
    """All that one call needs of an entry, taken under the engine's lock so that it can run without it."""

    def __init__(self, entry: Entry, call: Call, binding: Binding, sizes: Sizes) -> None:
        self.entry, self.sizes, self._call, self._binding = entry, sizes, call, binding
        self._executor, self.residents, self._footprints = entry.plan.executor, entry.residents, entry.footprints
        self.tensors = [*call.tensors, *map(self._resolve, entry.contract.carried)]

    def _resolve(self, part: Part | Argument) -> Any:
        if isinstance(part, Argument):
            return self._parts[part.position]
        return self._binding.get(part, part.value)

    def run(self) -> Any:
        entry, given = self.entry, self.tensors
        plan, contract = entry.plan, entry.contract
        if plan.machine.is_cross:
            raise ArgumentError(
                f'the tensors are on device cpu, but target "{plan.machine.target}" takes cuda tensors',
                help="this engine can be saved or exported; to call it, move the module and its inputs to the GPU",
            )
        if contract.outline.has_changes:
            containers = self._call.containers
            if len(set(map(id, containers))) < len(containers) or any(map(entry.guards.find, containers)):
                raise OverlapError("it changes lists or dicts, and is given one twice, or one of its own")
        footprints: list[Footprint] = []
        if plan.steps.updated:
            # The trace knew which tensors were one, and used the first.
            distinct = {
                id(x): Footprint.of(x, is_updated)
                for x, is_updated in zip(given[::-1], entry.updated[::-1], strict=True)
            }
            footprints = [*distinct.values(), *self._footprints]
            refuse_overlap(self._call, footprints)
        with torch.no_grad(), DisableAutocast():  # The trace has the casts.
            results = self._executor.call(given, self.residents, entry.replayer)
            if footprints:
                torch.autograd.graph.increment_version([each.tensor for each in footprints if each.is_updated])
            results = [each.to(device) for each, device in zip(results, plan.result_devices, strict=True)]
            if contract.sources is not None:
                results = [source.of(results, given, self._resolve, self.sizes) for source in contract.sources]
        self._parts = parts_of(self._call.given) if contract.outline.has_arguments else []
        for logger, level, message in contract.logged:
            logger.log(level, message)
        returned = contract.outline.filled(results, self._resolve, self.sizes)
        if not isinstance(returned, Returned):
            return returned
        returned.make_changes(self._call.given)
        for change in returned.effects:
            change.apply(self._resolve(change.part))
        return returned.result
