"""Engines for the files that `torch.export.save` writes."""

import inspect
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError
from tilewright.executor.saved.trees import Record
from tilewright.graph.engine.engine import Engine, compile_model
from tilewright.runtime import driver
from tilewright.torch_private import pytree


def is_export(path: Path) -> bool:
    """Whether it is an archive, but for one that Python can run."""
    return path.is_file() and zipfile.is_zipfile(path) and not zipfile.Path(path, "__main__.py").exists()


def engine_of_export(path: Path, *, keeps_ranges: bool) -> tuple[Engine, Sequence[Any], Mapping[str, Any]]:
    """Compiles what `torch.export.save` wrote, for its ranges or only its example inputs, which it also gives."""
    if not zipfile.is_zipfile(path):
        raise ArgumentError(
            f"{path} is not a whole file from torch.export.save" if path.exists() else f"there is no file {path}"
        )
    try:
        _stand_in_for_classes(path)
        program = torch.export.load(path)
    except RuntimeError:
        raise ArgumentError(f"PyTorch cannot load {path}, for the reason that it logged above") from None
    except Exception as error:  # A damaged part fails in whichever parser reads it.
        raise ArgumentError(f"PyTorch cannot load {path}", note=f"{type(error).__name__}: {error}") from None
    if program.example_inputs is None:
        raise ArgumentError(f"{path} holds no example inputs, so its shapes are not known")
    device = _device_for(Target.parse("auto").resolve())
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().to(device), program.example_inputs)
    rules = _rules(program) if keeps_ranges and program.range_constraints else None
    module, dynamic_shapes = move_to_device_pass(program, device).module(), None
    if rules is not None:
        for_args, for_kwargs = pytree.tree_unflatten(rules, program.call_spec.in_spec)
        dynamic_shapes = inspect.signature(module.forward).bind(*for_args, **for_kwargs).arguments
    return compile_model(module, args, kwargs, dynamic_shapes=dynamic_shapes), args, kwargs


def _stand_in_for_classes(path: Path) -> None:
    """Makes a record of each output class that the file names and PyTorch does not know, such as transformers' own.

    Importing its module instead would need that library, and would run whatever the file names.
    """
    with zipfile.ZipFile(path) as archive:
        models = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("/models/model.json")]
    calls = (call["signature"] for model in models for call in model["graph_module"]["module_call_graph"])
    specs = [json.loads(call["out_spec"])[1] for call in calls if call]
    for spec in specs:  # It grows.
        specs += spec["children_spec"]
        if spec["type"] and spec["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _stand_in_for(spec["type"])


def _stand_in_for(name: str) -> None:
    """Its context lists the fields, or for a dataclass those that are set and then the others."""

    class StandIn(Record):
        pass

    def made(values: Iterable[Any], fields: Any) -> Record:
        return Record(zip(fields[0] if fields and isinstance(fields[0], list) else fields, values, strict=True))

    pytree.register_pytree_node(StandIn, lambda x: ([*dict.values(x)], [*x]), made, serialized_type_name=name)


def _device_for(target: Target) -> str:
    """For a chip that is not here, the tensors stay on the host."""
    if target.kind != "cuda" or not driver.has_gpu() or target.chip is None:
        return "cpu"
    return "cuda" if driver.runs_code_for(target.chip.capability, driver.current_device()) else "cpu"


def _rules(program: ExportedProgram) -> list[dict[int, Any] | None]:
    """The `dynamic_shapes` of each of the user's inputs. The file keeps no names, so a size gets that of its axis."""
    roots: dict[Any, Any] = {}

    def rule(name: str, size: int | torch.SymInt) -> Any:
        if isinstance(size, int) or not (expr := size.node.expr).free_symbols:
            return None
        symbol, *others = expr.free_symbols
        offset, scale = expr.subs(symbol, 0), expr.coeff(symbol)
        if others or expr != scale * symbol + offset or not (scale.is_Integer and scale > 0):
            return Dim.DYNAMIC
        if (known := program.range_constraints[symbol]).lower == known.upper:
            return None
        most = int(known.upper) if known.upper.is_Integer else None
        root = roots.setdefault(symbol, Dim(name, min=int(known.lower), max=most))
        scaled = root if scale == 1 else root * int(scale)
        return scaled + int(offset) if offset else scaled

    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    given = ((node.name, node.meta["val"]) for node, spec in placeholders if spec.kind == InputKind.USER_INPUT)
    return [
        {axis: rule(f"{name}_{axis}", size) for axis, size in enumerate(x.shape)} if torch.is_tensor(x) else None
        for name, x in given
    ]
