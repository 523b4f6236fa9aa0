"""Finds the quantised weights among a checkpoint's tensors, and the parameter that each of them belongs to."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tilewright.errors import ArgumentError
from tilewright.graph.ops.quantized import PackedWeight
from tilewright.integrations.quantization.layers import is_transposed
from tilewright.integrations.quantization.schemes import SIBLINGS, SUFFIXES, Damaged, Parts, Scheme, packed

_PART = re.compile(rf"(.*\.)({'|'.join(SIBLINGS)})|(.*?)({'|'.join(SUFFIXES)})")
_EXPERT = re.compile(r"\.(\d+)\.[^.]+\.weight$")
_CODES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def stem_and_part(key: str) -> tuple[str, str]:
    """The name that the weight would have unquantised, and which of its parts that tensor is."""
    match = _PART.fullmatch(key)
    return (key, "") if match is None else (match[1] + "weight", match[2]) if match[1] else (match[3], match[4])


def _damaged(stem: str, reason: str) -> ArgumentError:
    return ArgumentError(
        f"the checkpoint's `{stem}` is damaged: {reason}",
        help="download the checkpoint again, and check that its config.json is its own",
    )


@dataclass(frozen=True)
class _Piece:
    """`n` rows of one matrix."""

    stem: str
    scheme: Scheme
    parts: Parts
    n: int


@dataclass(frozen=True)
class StoredWeight:
    """A parameter of `shape`, as (..., N, K), in the checkpoint's own tensors: the pieces of each of its matrices."""

    shape: tuple[int, ...]
    matrices: list[list[_Piece]]

    @property
    def pieces(self) -> list[_Piece]:
        return [piece for matrix in self.matrices for piece in matrix]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for piece in self.pieces for each in piece.parts.values())

    def read(self, device: torch.device) -> PackedWeight:
        """One matrix at a time, since repacking takes a byte for each code."""
        matrices = [self._matrix(pieces, device) for pieces in self.matrices]
        first, k = matrices[0], self.shape[-1]
        if len(self.shape) == 2:
            return first
        if any((each.format, each.scales.dtype) != (first.format, first.scales.dtype) for each in matrices):
            raise _damaged(self.pieces[0].stem, "the experts beside it have another format")
        codes, scales = torch.stack([each.codes for each in matrices]), torch.stack([each.scales for each in matrices])
        plain = torch.arange(k, device=device, dtype=torch.int32)
        orders = [plain if each.order is None else each.order for each in matrices]
        order = torch.stack(orders) if any(each is not plain for each in orders) else None
        return replace(first, codes=codes, scales=scales, order=order)

    def _matrix(self, pieces: Sequence[_Piece], device: torch.device) -> PackedWeight:
        found = []
        try:
            for piece in pieces:
                parts = {name: each.detach().to(device) for name, each in piece.parts.items()}
                found.append(piece.scheme.read(parts, piece.n, self.shape[-1]))
            return packed(found)
        except Damaged as reason:
            raise _damaged(piece.stem, str(reason)) from None


def find_weights(
    model: Any, tensors: Mapping[str, Tensor], schemes: Sequence[Scheme], conversions: Sequence[Any] = ()
) -> dict[str, StoredWeight]:
    """By the name of the parameter. `conversions` are transformers' own, from a checkpoint's names to the model's.

    It checks shapes and dtypes, but reads no values. Weights that the model has no place for are left out.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    stems = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in tensors.items():
        stem, part = stem_and_part(key)
        stems[stem][part] = tensor
    sources = defaultdict[str, dict[str, Any]](dict)
    for stem, parts in stems.items():
        if set(parts) != {""} or parts[""].dtype in _CODES:
            name, pattern = rename_source_key(stem, renamings, converters, model.base_model_prefix, parameters)
            if name not in parameters:
                name, pattern = rename_source_key(stem, [], [], model.base_model_prefix, parameters)
            if name in parameters and parameters[name].dim() > 1 and parameters[name].is_floating_point():
                sources[name][stem] = pattern

    def stored(name: str, patterns: dict[str, Any]) -> StoredWeight:
        is_flipped = is_transposed(model.get_submodule(name.rpartition(".")[0]))
        shape = tuple((parameters[name].mT if is_flipped else parameters[name]).shape)
        converter = by_pattern.get(next(iter(patterns.values())))
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in getattr(converter, "operations", ())]
        if steps in ([], [("Transpose", None)]) and len(patterns) == 1:
            [stem] = patterns
            is_flipped ^= bool(steps) and not converter.operations[0].check_dims  # type: ignore[union-attr]
            return _whole(stem, stems[stem], schemes, shape, is_flipped)
        merges = [("MergeModulelist", 0)] * (len(shape) - 2)
        if converter is None or is_flipped or steps not in (merges, [*merges, ("Concatenate", len(merges))]):
            raise ArgumentError(
                f"`{name}` cannot be loaded quantised: {type(model).__name__} rearranges it as it loads"
            )
        places = {(_expert(stem) if merges else 0, pattern): stem for stem, pattern in patterns.items()}
        wanted = [[(e, each) for each in converter.source_patterns] for e in range(shape[0] if merges else 1)]
        if places.keys() != (needed := {place for matrix in wanted for place in matrix}):
            raise _damaged(name, f"{len(places)} of its pieces are quantised, and it needs {len(needed)}")
        n = shape[-2] // len(converter.source_patterns)
        return StoredWeight(
            shape, [[_piece(places[x], stems[places[x]], schemes, n, shape[-1]) for x in row] for row in wanted]
        )

    return {name: stored(name, patterns) for name, patterns in sources.items()}


def _expert(stem: str) -> int:
    return int(match[1]) if (match := _EXPERT.search(stem)) else -1


def _piece(stem: str, parts: Parts, schemes: Sequence[Scheme], n: int, k: int) -> _Piece:
    misfits = {scheme: scheme.misfits(parts, n, k) for scheme in schemes}
    scheme = min(misfits, key=lambda each: len(misfits[each]), default=None)
    if scheme is None or misfits[scheme]:
        raise _damaged(stem, "the config describes no format" if scheme is None else "; ".join(misfits[scheme]))
    return _Piece(stem, scheme, parts, n)


def _whole(
    stem: str, parts: Parts, schemes: Sequence[Scheme], shape: tuple[int, ...], is_flipped: bool
) -> StoredWeight:
    """Tensors for all of a parameter. Unpacked codes may be (..., K, N), as `is_flipped` says of square ones."""
    *experts, n, k = shape
    if "" in parts and (is_flipped if n == k else parts[""].shape[-2:] == (k, n)):
        parts = {name: each.mT if each.dim() == len(shape) else each for name, each in parts.items()}
    if not experts:
        return StoredWeight(shape, [[_piece(stem, parts, schemes, n, k)]])
    if any(list(each.shape[:1]) != experts for each in parts.values()):
        raise _damaged(stem, f"some of its tensors are not for {experts[0]} experts")
    each_expert = ({name: each[e] for name, each in parts.items()} for e in range(experts[0]))
    return StoredWeight(shape, [[_piece(stem, own, schemes, n, k)] for own in each_expert])


def by_layer(model: nn.Module, weights: Mapping[str, StoredWeight]) -> dict[str, dict[str, StoredWeight]]:
    layers = defaultdict[str, dict[str, StoredWeight]](dict)
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name in weights:
            layer, _, own = name.rpartition(".")
            layers[layer][own] = weights[name]
    return layers
