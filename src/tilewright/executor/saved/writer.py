"""Writes executables, their state, and the forms of their calls to one file."""

import hashlib
import inspect
import platform
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright.backends.cuda.chips import Chip
from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call, Returned
from tilewright.executor.executable import Block, Executable, HostCall, RangeCheck, leaves
from tilewright.executor.ranges import Declared
from tilewright.executor.saved import changes, file, trees
from tilewright.executor.saved.argument_guards import ArgumentGuards
from tilewright.executor.saved.file import Json
from tilewright.executor.saved.manifest import Encoder
from tilewright.executor.saved.signatures import encode_declared
from tilewright.runtime import cxx


@dataclass(frozen=True)
class SavedPlan:
    """`call` has distinct tensors, and `returned` is what it gives, with `results` for the executable's results.

    `constants` are the blocks of the state that nothing ever writes, so that equal ones need be stored only once.
    `written` are all that a call may change. The values of the `specialised` tensors are compiled in.
    """

    executable: Executable
    state: Mapping[Block, Tensor]
    constants: Collection[Block]
    written: Collection[Block]
    specialised: Sequence[Tensor]
    call: Call
    declared: Sequence[Declared] | None
    guards: ArgumentGuards
    returned: Any
    results: Sequence[Tensor]
    to_host: Sequence[bool]


def refuse_pytorch(executable: Executable) -> None:
    calls = (step for step in leaves(executable.steps) if isinstance(step, HostCall))
    if names := sorted({step.name for step in calls if not isinstance(step.function, RangeCheck)}):
        raise ArgumentError(
            f"the engine cannot be saved, because it calls PyTorch for {', '.join(f'`{name}`' for name in names)}",
            note="a saved engine or a C library holds only launches of Tilewright's kernels",
            help="move that work out of the module, and save the rest",
        )


def bytes_of(tensor: Tensor, count: int) -> Tensor:
    """A copy, on the host, of the memory that starts where the tensor does."""
    stretch = tensor.detach().as_strided([count // tensor.itemsize], [1])
    return stretch.to("cpu", copy=True).view(torch.uint8)


def save(path: Path, signature: inspect.Signature, chip: Chip | None, plans: Sequence[SavedPlan]) -> None:
    """Of two plans that serve one call equally well, the later is used."""
    encoder, state, names = Encoder(), dict[str, Tensor](), dict[Hashable, str]()

    def buffer(plan: SavedPlan, block: Block) -> str:
        tensor = plan.state[block]
        identity: Hashable = tensor.device, tensor.data_ptr(), block.bytes
        if block in plan.constants and len(plans) > 1:
            identity = hashlib.sha256(bytes_of(tensor, block.bytes).numpy().data).digest()
        if identity not in names:
            names[identity] = f"{file.STATE}{len(state)}/{block.name}"
            state[names[identity]] = bytes_of(tensor, block.bytes)
        return names[identity]

    def encoded(plan: SavedPlan) -> Json:
        result = plan.returned.result if isinstance(plan.returned, Returned) else plan.returned
        return {
            "arguments": trees.encode(plan.call.arguments, plan.call.tensors),
            "example": plan.call.shapes,
            "declared": encode_declared(plan.declared),
            "result": trees.encode(result, plan.results),
            "changes": changes.encode(plan.returned, plan.call, plan.results),
            "to_host": plan.to_host,
            "guards": asdict(plan.guards),
            "executable": encoder.executable(plan.executable, {x: buffer(plan, x) for x in plan.executable.state}),
        }

    target: Json = {"kind": "cpu", "machine": platform.machine(), "features": sorted(cxx.processor_features())}
    if chip is not None:
        target = {"kind": "cuda", "arch": chip.arch, "capability": chip.capability}
    manifest = {
        "target": target,
        "parameters": [{"name": name, "kind": each.kind.name.lower()} for name, each in signature.parameters.items()],
        "plans": [*map(encoded, plans)],
        "kernels": encoder.kernels,
        "libraries": encoder.libraries,
    }
    file.write(path, manifest, encoder.code, state)
