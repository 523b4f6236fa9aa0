"""The GPUs that we compile for, as features, limits and rates. Nothing else tests a chip's name or generation.

Limits are from the CUDA C++ Programming Guide, "Compute Capabilities". Which chip has a feature is from the "Target ISA
Notes" of the PTX ISA section that is named beside it.
"""

import re
from dataclasses import dataclass, replace
from enum import Flag, auto

KIB = 1024


class Feature(Flag):
    """Hardware that the compiler can do without. In lower case, the names are those of a target's `-without=`."""

    CP_ASYNC = auto()  # "cp.async"
    LDMATRIX = auto()  # "ldmatrix"
    BF16 = auto()  # "cvt" and "fma" for it; and "mma" with bf16, tf32 and f64 operands, or 32 bytes along K
    FP8_MMA = auto()  # "mma", with e4m3 and e5m2 operands
    STMATRIX = auto()  # "stmatrix"
    VECTOR_ATOMICS = auto()  # "red", with `.v2`, `.v4` and bf16x2
    DEPENDENT_LAUNCH = auto()  # "griddepcontrol"
    CLUSTERS = auto()  # "barrier.cluster" and "mapa": distributed shared memory
    TMA = auto()  # "cp.async.bulk.tensor"
    MULTICAST = auto()  # Its `.multicast::cluster`, which needs TMA and clusters
    SETMAXNREG = auto()  # "setmaxnreg"
    WGMMA = auto()  # "wgmma.mma_async"


@dataclass(frozen=True, slots=True)
class Rates:
    """What one SM does in a cycle, for the cost models.

    The defaults are an H100's, fitted to timings of about a thousand GEMM and attention schedules. No other chip has
    been measured, so the others differ only in the arithmetic that their data sheets give.
    """

    tensor_bytes: float = 4096  # The tensor cores' multiply-adds, times the bytes of an element.
    scalar_multiply_adds: float = 128
    softmax_scores: float = 16.3  # The special-function unit alone would allow 16.
    smem_bytes: float = 172.0
    load_bytes: float = 126.0  # From L2, when neighbouring blocks read the same rows.
    l2_bytes: float = 42.0  # An SM's share of L2's bandwidth, when they do not.
    dram_bytes: float = 13.0  # An SM's share of DRAM's bandwidth. `Machine` takes it from the device.
    load_latency: float = 1010.0  # In cycles.


@dataclass(frozen=True, slots=True)
class Chip:
    """`shared_bytes` is the most that one block may have. `sms` is typical, until a device gives its own."""

    arch: str
    capability: tuple[int, int]
    shared_bytes: int
    sms: int
    features: Feature
    threads_per_sm: int = 2048
    rates: Rates = Rates()

    def has(self, features: Feature) -> bool:
        return features in self.features

    def without(self, features: Feature) -> "Chip":
        """The same chip, held to code that uses neither these features nor those that need them."""
        if features & (Feature.TMA | Feature.CLUSTERS):
            features |= Feature.MULTICAST
        if features & Feature.BF16:
            features |= Feature.FP8_MMA | Feature.WGMMA | Feature.VECTOR_ATOMICS
        return replace(self, features=self.features & ~features)


class _Chips(dict[str, Chip]):
    def __missing__(self, arch: str) -> Chip:
        """A chip that is not listed has the features of the row before it, and limits that any chip meets."""
        found = re.fullmatch(r"sm_(\d\d?)(\d)", arch)
        capability = (int(found[1]), int(found[2])) if found else (0, 0)
        if not (earlier := [each for each in self.values() if each.capability < capability and each.arch[-1] != "a"]):
            raise KeyError(arch)
        nearest = earlier[-1].without(Feature.CLUSTERS)
        limits = min(nearest.shared_bytes, 99 * KIB), nearest.sms, nearest.features, min(nearest.threads_per_sm, 1536)
        return Chip(arch, capability, *limits, nearest.rates)


_TURING = Feature.LDMATRIX
_AMPERE = _TURING | Feature.CP_ASYNC | Feature.BF16
_ADA = _AMPERE | Feature.FP8_MMA
_HOPPER = ~Feature(0)
# Blackwell has no wgmma. Its setmaxnreg, and its multicast at full speed, need an arch-specific target such as sm_100a.
_BLACKWELL = _HOPPER & ~(Feature.WGMMA | Feature.SETMAXNREG | Feature.MULTICAST)
_GEFORCE_BLACKWELL = _BLACKWELL & ~Feature.CLUSTERS  # Its clusters end at 8 blocks, and split-K may ask for 16.
_T4 = Rates(tensor_bytes=1024, scalar_multiply_adds=64)
_A100 = Rates(tensor_bytes=2048, scalar_multiply_adds=64)
_GEFORCE = Rates(tensor_bytes=1024)  # Sums in float32 halve it again on some cards.

CHIPS = _Chips(
    (chip.arch, chip)
    for chip in (
        Chip("sm_75", (7, 5), 64 * KIB, 40, _TURING, threads_per_sm=1024, rates=_T4),  # T4
        Chip("sm_80", (8, 0), 163 * KIB, 108, _AMPERE, rates=_A100),  # A100
        Chip("sm_86", (8, 6), 99 * KIB, 82, _AMPERE, threads_per_sm=1536, rates=_GEFORCE),  # RTX 3090
        Chip("sm_87", (8, 7), 163 * KIB, 16, _AMPERE, threads_per_sm=1536, rates=_GEFORCE),  # Jetson AGX Orin
        Chip("sm_89", (8, 9), 99 * KIB, 128, _ADA, threads_per_sm=1536, rates=_GEFORCE),  # RTX 4090
        Chip("sm_90", (9, 0), 227 * KIB, 132, _ADA),  # An H100 held to mma.sync and cp.async.
        Chip("sm_90a", (9, 0), 227 * KIB, 132, _HOPPER),  # H100 SXM
        Chip("sm_100", (10, 0), 227 * KIB, 148, _BLACKWELL),  # B200
        Chip("sm_103", (10, 3), 227 * KIB, 148, _BLACKWELL),  # B300
        Chip("sm_120", (12, 0), 99 * KIB, 170, _GEFORCE_BLACKWELL, threads_per_sm=1536, rates=_GEFORCE),  # RTX 5090
        Chip("sm_121", (12, 1), 99 * KIB, 48, _GEFORCE_BLACKWELL, threads_per_sm=1536, rates=_GEFORCE),  # GB10
    )
)
