"""The published ways to store a quantised weight: which tensors it has in a checkpoint, and what they mean.

A weight's *parts* are named by what follows the name that it would have unquantised, as `_scale` in `weight_scale`.
GPTQ and AWQ name theirs in place of `weight`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.graph.ops.quantized import PackedWeight, reinterpreted
from tilewright.language.core.formats import WeightFormat

SUFFIXES = ("_scale_inv", "_scales", "_scale", "_packed", "_blocks", "_zero_point", "_shape", "_g_idx")
SIBLINGS = ("qweight", "qzeros", "scales", "g_idx")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of eight outputs.
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
INDICES = (torch.int32, torch.int64)
Parts: TypeAlias = Mapping[str, Tensor]


class Damaged(Exception):
    """The values of a weight's parts cannot be right. The message says why."""


class Part(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    is_optional: bool = False


class Matrix(NamedTuple):
    """A code for each weight, a scale and a zero point for each block, and the group of each column, if it says."""

    format: WeightFormat
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _split(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, whose words have the first in their low bits."""
    codes = reinterpreted(words, torch.uint8)
    return (torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2) if bits == 4 else codes)[..., :count]


def _joined(codes: Tensor, bits: int) -> Tensor:
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % (32 // bits)))
    return reinterpreted(codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes, torch.int32)


@dataclass(frozen=True)
class Scheme:
    format: WeightFormat

    def blocks(self, n: int, k: int) -> tuple[int, int]:
        return -(-n // self.format.rows), -(-k // (self.format.group or k))

    def layout(self, n: int, k: int) -> dict[str, Part]:
        raise NotImplementedError

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        raise NotImplementedError

    def misfits(self, parts: Parts, n: int, k: int) -> list[str]:
        """Why those parts are not an (n, k) weight of this scheme. It reads no values."""
        layout = self.layout(n, k)
        found = [f"it has no {_label(name)}" for name, x in layout.items() if name not in parts and not x.is_optional]
        for name, tensor in parts.items():
            if name not in layout:
                found.append(f"its format has no use for {_label(name)}")
            elif tensor.dtype not in layout[name].dtypes:
                found.append(f"{_label(name)} is {tensor.dtype}, not {layout[name].dtypes[0]}")
            elif tensor.shape not in layout[name].shapes:
                found.append(f"{_label(name)} has the shape {tuple(tensor.shape)}, not {layout[name].shapes[0]}")
        return found


def _label(part: str) -> str:
    return f"`{part}`" if part in SIBLINGS else f"`weight{part}`"


@dataclass(frozen=True)
class Bytes(Scheme):
    """A byte for each weight: e4m3, or a signed integer."""

    scale: str
    is_per_tensor: bool = False
    codes: str = ""

    def layout(self, n: int, k: int) -> dict[str, Part]:
        shapes = ((1,), (), (1, 1)) if self.is_per_tensor else (self.blocks(n, k),)
        dtype = torch.float8_e4m3fn if self.format.kind == "fp8" else torch.int8
        return {
            self.codes: Part(((n, k),), (dtype,)),
            self.scale: Part(shapes, FLOATS + EXPONENTS),
            "_zero_point": Part(shapes, (dtype,), is_optional=True),
        }

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        codes, scales, zeros = parts[self.codes], parts[self.scale], parts.get("_zero_point")
        scales = torch.exp2(scales.view(torch.uint8).float() - 127) if scales.dtype in EXPONENTS else scales
        scales = scales.expand(self.blocks(n, k))
        if self.format.kind != "fp8":
            zeros = torch.zeros_like(scales) if zeros is None else zeros.to(scales.dtype).expand_as(scales)
            return Matrix(self.format, codes.view(torch.uint8) ^ 128, scales, zeros + 128)
        if zeros is not None and zeros.float().any():
            raise Damaged("it is fp8, but has zero points")
        if (codes.view(torch.uint8) & 127).amax() == 127:
            raise Damaged("some of its codes are NaN")
        return Matrix(self.format, codes, scales.float())


@dataclass(frozen=True)
class PackQuantized(Scheme):
    """Of compressed-tensors. Codes are packed along K, and zero points along N."""

    is_symmetric: bool

    def layout(self, n: int, k: int) -> dict[str, Part]:
        bits, groups = self.format.bits, self.blocks(n, k)[1]
        return {
            "_packed": Part(((n, _words(k, bits)),), (torch.int32,)),
            "_scale": Part(((n, groups),), FLOATS),
            "_shape": Part(((2,),), INDICES, is_optional=True),
            "_g_idx": Part(((k,),), INDICES, is_optional=True),
        } | ({} if self.is_symmetric else {"_zero_point": Part(((_words(n, bits), groups),), (torch.int32,))})

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        bits, scales = self.format.bits, parts["_scale"]
        if "_shape" in parts and parts["_shape"].tolist() != [n, k]:
            raise Damaged(f"it says that its shape is {parts['_shape'].tolist()}, not {[n, k]}")
        middle = torch.full_like(scales, 2 ** (bits - 1))
        zeros = middle if self.is_symmetric else _split(parts["_zero_point"].T, bits, n).T
        return Matrix(self.format, _split(parts["_packed"], bits, k), scales, zeros, parts.get("_g_idx"))


@dataclass(frozen=True)
class Gptq(Scheme):
    """Codes are packed along K, and zero points along N. Version 1 stores each zero point less one."""

    zero_offset: int

    def layout(self, n: int, k: int) -> dict[str, Part]:
        bits, groups = self.format.bits, self.blocks(n, k)[1]
        return {
            "qweight": Part(((_words(k, bits), n),), (torch.int32,)),
            "qzeros": Part(((groups, _words(n, bits)),), (torch.int32,)),
            "scales": Part(((groups, n),), FLOATS),
            "g_idx": Part(((k,),), INDICES, is_optional=True),
        }

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        bits = self.format.bits
        zeros = _split(parts["qzeros"], bits, n).T.int() + self.zero_offset
        return Matrix(self.format, _split(parts["qweight"].T, bits, k), parts["scales"].T, zeros, parts.get("g_idx"))


@dataclass(frozen=True)
class Awq(Scheme):
    """Codes and zero points are packed along N, with the even outputs first."""

    def layout(self, n: int, k: int) -> dict[str, Part]:
        groups = self.blocks(n, k)[1]
        return {
            "qweight": Part(((k, _words(n, 4)),), (torch.int32,)),
            "qzeros": Part(((groups, _words(n, 4)),), (torch.int32,)),
            "scales": Part(((groups, n),), FLOATS),
        }

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        def by_output(words: Tensor) -> Tensor:
            return _split(words[..., None], 4, 8).permute(1, 2, 0)[:, AWQ_PLACES].flatten(0, 1)[:n]

        return Matrix(self.format, by_output(parts["qweight"]), parts["scales"].T, by_output(parts["qzeros"]))


@dataclass(frozen=True)
class Mxfp4(Scheme):
    def layout(self, n: int, k: int) -> dict[str, Part]:
        blocks = self.blocks(n, k)
        return {"_blocks": Part(((*blocks, 16),), (torch.uint8,)), "_scales": Part((blocks,), (torch.uint8,))}

    def read(self, parts: Parts, n: int, k: int) -> Matrix:
        if parts["_scales"].amax() == 255:
            raise Damaged("some of its scales are NaN")
        return Matrix(self.format, _split(parts["_blocks"].flatten(1), 4, k), parts["_scales"])


def packed(pieces: list[Matrix]) -> PackedWeight:
    """The pieces one above another, as gate and up are. Columns are sorted by group, if they are not already."""
    format, k, groups = pieces[0].format, pieces[0].codes.shape[1], pieces[0].groups
    if not all(each.format == format and _are_equal(each.groups, groups) for each in pieces):
        raise Damaged("its pieces are grouped in different ways")
    if any(len(each.codes) % format.rows for each in pieces[:-1]):  # A block would straddle two pieces.
        pieces = [x._replace(scales=x.scales.repeat_interleave(format.rows, 0)[: len(x.codes)]) for x in pieces]
        format = replace(format, rows=1)
    codes, scales = torch.cat([each.codes for each in pieces]), torch.cat([each.scales for each in pieces])
    zeros = torch.cat([each.zeros for each in pieces if each.zeros is not None]) if format.has_zeros else None
    if not scales.isfinite().all():
        raise Damaged("some of its scales are not finite")
    order = None
    if groups is not None and not torch.equal(groups.long(), plain := _plain_groups(format, k, groups.device)):
        sorted_groups, order = groups.long().sort(stable=True)
        if not torch.equal(sorted_groups, plain):
            raise Damaged(f"its `g_idx` does not put {format.group or k} inputs in each group")
        codes, order = codes[:, order], order.int()
    return replace(PackedWeight.of(format, codes, scales, zeros), order=order)


def _plain_groups(format: WeightFormat, k: int, device: torch.device) -> Tensor:
    return torch.arange(k, device=device) // (format.group or k)


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


# ---- A checkpoint's `quantization_config` ----


def _expect(config: Mapping[str, Any], key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise ArgumentError(
            f"the checkpoint's `{key}` is {value!r}, and Tilewright reads only {', '.join(map(repr, allowed))}",
            help="transformers' own `from_pretrained` may load it, with the format's library",
        )
    return value


def _size(value: Any, what: str) -> int:
    if type(value) is not int or value <= 0:
        raise ArgumentError(f"the checkpoint's `{what}` has {value!r} where it needs a positive integer")
    return value


def _group(config: Mapping[str, Any]) -> int:
    return 0 if config.get("group_size") == -1 else _size(config.get("group_size", 128), "group_size")


def _block(block: Any, what: str) -> tuple[int, int]:
    """Its group, and its rows."""
    rows, group = block if isinstance(block, list | tuple) and len(block) == 2 else (block, None)
    return _size(group, what), _size(rows, what)


def _fp8(config: Mapping[str, Any]) -> Iterator[Scheme]:
    _expect(config, "fmt", ("e4m3",), "e4m3")
    if (block := config.get("weight_block_size", (128, 128))) is not None:
        yield Bytes(WeightFormat("fp8", *_block(block, "weight_block_size"), fp8_activations=True), "_scale_inv")
    if config.get("weight_block_size") is None:
        format = WeightFormat("fp8", fp8_activations=True)
        yield from (Bytes(format, scale, is_per_tensor=True) for scale in ("_scale_inv", "_scale"))


def _compressed_tensors(config: Mapping[str, Any]) -> Iterator[Scheme]:
    _expect(config, "transform_config", (None, {}))
    _expect(config.get("sparsity_config") or {}, "format", ("dense",), "dense")
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        names = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
        is_packed = _expect(group, "format", names, config.get("format")) == names[0]
        is_float = _expect(weights, "type", ("int",) if is_packed else ("int", "float"), "int") == "float"
        bits = _expect(weights, "num_bits", (4, 8) if is_packed else (8,), 8)
        strategies = ("group", "channel", *(() if is_packed else ("tensor", "block")[: 1 + is_float]))
        strategy = _expect(weights, "strategy", strategies)
        block = (_group(weights) if strategy == "group" else 0, 1)
        block = _block(weights.get("block_structure"), "block_structure") if strategy == "block" else block
        rounds_inputs = is_float and (group.get("input_activations") or {}).get("type") == "float"
        format = WeightFormat("fp8" if is_float else f"int{bits}", *block, fp8_activations=rounds_inputs)
        if is_packed:
            yield PackQuantized(format, weights.get("symmetric", True))
        else:
            yield from (Bytes(format, "_scale", strategy == "tensor", codes) for codes in ("", "_packed"))


def _gptq(config: Mapping[str, Any]) -> Iterator[Scheme]:
    version = _expect(config, "checkpoint_format", ("gptq", "gptq_v2"), config.get("format") or "gptq")
    _expect(config, "is_marlin_format", (False,), False)
    for own in (config, *({**config, **overrides} for overrides in (config.get("dynamic") or {}).values())):
        yield Gptq(WeightFormat(f"int{_expect(own, 'bits', (4, 8))}", _group(own)), int(version == "gptq"))


def _awq(config: Mapping[str, Any]) -> Iterator[Scheme]:
    _expect(config, "version", ("gemm",), config.get("format") or "gemm")
    _expect(config, "bits", (4,), 4)
    yield Awq(WeightFormat("int4", _group(config)))


_METHODS: dict[str, Callable[[Mapping[str, Any]], Iterator[Scheme]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda _: iter([Mxfp4(WeightFormat("mxfp4", 32))]),
}


def schemes_of(config: Mapping[str, Any]) -> list[Scheme]:
    """Those that the checkpoint may use. The tensors of each weight then show which one it has."""
    try:
        return list(dict.fromkeys(_METHODS[_expect(config, "quant_method", tuple(_METHODS))](config)))
    except (AttributeError, TypeError) as error:
        raise ArgumentError(f"the checkpoint's `quantization_config` is malformed: {error}") from error


# ---- Writing ----


def parts_of(weight: PackedWeight, *, is_plain_matrix: bool) -> dict[str, Tensor]:
    """As compressed-tensors or MXFP4 has them. The former only has (N, K) parameters, so the fp8 codes of any other go
    by another name: they are (..., N, K) too, whatever the parameter's shape."""
    (codes, scales, zeros), bits = weight.parts(), weight.format.bits
    if weight.format.kind == "mxfp4":
        return {"_blocks": reinterpreted(_joined(codes, 4), torch.uint8).unflatten(-1, (-1, 16)), "_scales": scales}
    if zeros is None:
        return {"" if is_plain_matrix else "_packed": codes, "_scale": scales}
    if not torch.equal(zeros, zeros.round().clamp(0, 2**bits - 1)):
        raise ArgumentError(
            f"compressed-tensors cannot hold these zero points, which are not all integers from 0 to {2**bits - 1}",
            help="`save_pretrained(path, state_dict=model.state_dict())` saves them unpacked",
        )
    parts = {"_scale": scales, "_zero_point": _joined(zeros.mT, bits).mT}
    parts["_shape"] = torch.tensor(codes.shape[-2:]).expand(*codes.shape[:-2], 2)
    if weight.order is not None:
        places = weight.order.argsort()
        codes, parts["_g_idx"] = codes.take_along_dim(places.unsqueeze(-2), -1), (places // weight.format.group).int()
    return parts | {"_packed": _joined(codes, bits)}


def config_of(targets: Mapping[WeightFormat, list[str]], ignored: list[str]) -> dict[str, Any]:
    """For a model whose layers of those names have those formats. `ignored` are its other linear layers."""
    if any(format.kind == "mxfp4" for format in targets):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ignored}

    def described(format: WeightFormat) -> dict[str, Any]:
        weights: dict[str, Any] = {"num_bits": format.bits, "type": "int" if format.has_zeros else "float"}
        weights |= {"symmetric": not format.has_zeros, "dynamic": False, "strategy": "channel"}
        inputs = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, "strategy": "token"}
        if format.rows > 1:
            weights |= {"strategy": "block", "block_structure": [format.rows, format.group]}
            inputs |= {"strategy": "group", "group_size": format.group}
        elif format.group:
            weights |= {"strategy": "group", "group_size": format.group}
        return {
            "targets": targets[format] if len(targets) > 1 else ["Linear"],
            "format": "pack-quantized" if format.has_zeros else "float-quantized",
            "weights": weights,
            "input_activations": inputs if format.fp8_activations else None,
        }

    groups = {f"group_{number}": described(format) for number, format in enumerate(targets)}
    names = {each["format"] for each in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": names.pop() if len(names) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignored,
    }
