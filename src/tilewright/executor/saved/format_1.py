"""Converts a manifest of format 1, which release 0.1 wrote, to the current format.

Format 1 has no kernels apart from its steps, and no expressions. It gives an address as a `buffer` and an `offset`
in bytes. The inputs, the outputs and the intermediates all lie in the buffer "arena", where each input and output
has a stretch to itself.
"""

import json

import torch

from tilewright.executor.saved.file import Json
from tilewright.runtime.arguments import span

_ARENA, _ALIGNMENT = "arena", 256
_LAUNCH_FIELDS = ("name", "blocks", "threads", "shared_bytes", "cluster", "persistent", "dependent")


def upgraded(manifest: Json) -> Json:
    if "kernels" in manifest:
        return manifest
    kernels: dict[str, int] = {}
    plans = [_Plan(plan, kernels).converted() for plan in manifest["plans"]]
    return manifest | {"plans": plans, "kernels": [*map(json.loads, kernels)]}


class _Plan:
    def __init__(self, plan: Json, kernels: dict[str, int]) -> None:
        self._plan, self._kernels = plan, kernels
        self._blocks: list[Json] = []
        self._layouts: list[Json] = []
        self._stretches: list[range] = []
        self._buffers: dict[str, int] = {}
        for tensor in (*plan["inputs"], *plan["outputs"]):
            size = span(tensor["shape"], tensor["strides"]) * getattr(torch, tensor["dtype"]).itemsize
            self._blocks.append({"name": "input or output", "bytes": size})
            self._stretches.append(
                range(tensor["offset"], tensor["offset"] + -(-max(size, 1) // _ALIGNMENT) * _ALIGNMENT)
            )

    def converted(self) -> Json:
        plan, inputs = self._plan, self._plan["inputs"]
        executable = {
            "symbols": {},
            "guards": [],
            "inputs": [*map(self._view, inputs)],
            "results": [*map(self._view, plan["outputs"])],
            "updated": [number for number, each in enumerate(inputs) if each["updated"]],
            "steps": [*map(self._step, plan["steps"])],
            "blocks": self._blocks,
            "layouts": self._layouts,
            "expressions": {},
        }
        return {
            "arguments": plan["arguments"],
            "result": plan["result"],
            "declared": None,
            "changes": [],
            "to_host": [each["to_host"] for each in plan["outputs"]],
            "guards": {
                "same": [*range(len(inputs))],
                "also": None,
                "strides": [None] * len(inputs),
                "offsets": False,
                "tags": None,
            },
            "executable": executable,
        }

    def _locate(self, address: Json) -> tuple[int, int]:
        """A block, and an offset in bytes."""
        buffer, offset = address["buffer"], address["offset"]
        for number, stretch in enumerate(self._stretches if buffer == _ARENA else ()):
            if offset in stretch:
                return number, offset - stretch.start
        if buffer not in self._buffers:
            self._buffers[buffer] = len(self._blocks)
            own = {"bytes": self._plan["arena_bytes"]} if buffer == _ARENA else {"bytes": 0, "buffer": buffer}
            self._blocks.append({"name": buffer, **own})
        return self._buffers[buffer], offset

    def _view(self, tensor: Json) -> Json:
        block, offset = self._locate(tensor)
        elements = offset // getattr(torch, tensor["dtype"]).itemsize
        self._layouts.append([tensor["dtype"], tensor["shape"], tensor["strides"], elements])
        return [block, len(self._layouts) - 1]

    def _step(self, step: Json) -> Json:
        if step["kind"] == "check_range":
            return {"check_range": [step["low"], step["end"], ""], "tensor": self._view(step["tensor"])}
        arguments, types, parameters = [], list[str | None](), []
        for position, parameter in enumerate(each for each in step["parameters"] if "multiply" not in each):
            tensor_map = parameter.get("tensor_map")
            if address := (tensor_map or parameter).get("address"):
                arguments.append(self._view(address | {"dtype": "uint8", "shape": [0], "strides": [1]}))
                types.append(None)
            else:
                arguments.append(parameter["integer"])
                types.append(f"int{8 * parameter['bytes']}")
            shape = tensor_map and {name: value for name, value in tensor_map.items() if name != "address"}
            parameters.append(shape | {"argument": position, "tf32": False} if shape else position)
        if step["kind"] == "call":
            gemms = [each["multiply"] for each in step["parameters"] if "multiply" in each]
            fields = {"library": step["library"], "gemms": gemms, "faults": step["faults"]}
        else:
            launch = {name: step[name] for name in _LAUNCH_FIELDS}
            launch |= {"lone_bytes": 0, "may_halve": False, "cooperative": False, "constants": []}
            fields = {"cubin": step["cubin"], "launches": [launch | {"parameters": parameters}]}
        kernel = json.dumps({"name": step["name"], "types": types, **fields})
        return {"kernel": self._kernels.setdefault(kernel, len(self._kernels)), "arguments": arguments}
