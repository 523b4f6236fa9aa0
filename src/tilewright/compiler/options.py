"""`pass_configs` and `compile_flags`, read into the options that the compiler acts on."""

import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tilewright.backends.cuda.chips import Chip, Feature
from tilewright.backends.cuda.module import CudaOptions
from tilewright.errors import ArgumentError

SCHEDULE_KEY = "tw.schedule"


class PassConfigKey(StrEnum):
    """The keys of `pass_configs`. Those after the first five are accepted, and have no effect."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"

    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"


_DISABLES = {PassConfigKey.TL_DISABLE_TMA_LOWER: Feature.TMA, PassConfigKey.TL_DISABLE_WGMMA: Feature.WGMMA}
# nvcc's flags, without their dashes. NVRTC takes the first kind; the second asks for what is so anyway.
_FORWARDED = ("use_fast_math", "ftz", "fmad", "prec-div", "prec-sqrt", "maxrregcount")
_NEEDLESS = ("O", "std", "expt-", "extended-lambda", "U__CUDA_NO_", "Wno-")


@dataclass(frozen=True)
class Options:
    """The fields of `CudaOptions` that the user chooses, the chip's features to do `without`, and flags for NVRTC."""

    fast_math: bool
    without: Feature
    insert_barriers: bool
    schedule: tuple[tuple[str, int], ...]
    flags: tuple[str, ...]
    check_races: bool = True

    @staticmethod
    def parse(pass_configs: Mapping[str, Any], compile_flags: Sequence[str]) -> "Options":
        for key in pass_configs.keys() - {*PassConfigKey, SCHEDULE_KEY}:
            warnings.warn(f"the unknown pass config {key!r} is ignored", stacklevel=3)
        schedule = pass_configs.get(SCHEDULE_KEY, {})
        if not isinstance(schedule, Mapping) or not all(isinstance(value, int) for value in schedule.values()):
            raise ArgumentError(f'pass config "{SCHEDULE_KEY}" must map names to integers, but is {schedule!r}')
        asked = ["--use_fast_math"] * bool(pass_configs.get(PassConfigKey.TL_ENABLE_FAST_MATH))
        flags = tuple(dict.fromkeys(_for_nvrtc([*asked, *compile_flags])))
        return Options(
            fast_math="--use_fast_math" in flags,
            without=Feature(sum(feature.value for key, feature in _DISABLES.items() if pass_configs.get(key))),
            insert_barriers=not pass_configs.get(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC),
            schedule=tuple(sorted(schedule.items())),
            flags=flags,
            check_races=not pass_configs.get(PassConfigKey.TL_DISABLE_DATA_RACE_CHECK),
        )

    def for_cuda(self, chip: Chip, irregular: frozenset[int]) -> CudaOptions:
        return CudaOptions(
            chip.without(self.without),
            irregular,
            fast_math=self.fast_math,
            insert_barriers=self.insert_barriers,
            schedule=self.schedule,
        )


def _for_nvrtc(flags: Sequence[str]) -> Iterator[str]:
    words = iter([word for flag in flags for word in shlex.split(flag)])
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if name == "use_fast_math":
            yield "--use_fast_math"
        elif name in ("ptxas-options", "Xptxas"):  # Unlike nvcc, NVRTC does not split these at commas.
            yield from (f"--ptxas-options={piece}" for piece in (value if equals else next(words, "")).split(","))
        elif name in _FORWARDED:
            yield f"--{name}={value if equals else next(words, '')}"
        elif word.startswith("-D") or word in ("-lineinfo", "--generate-line-info"):
            yield word
        elif not name.startswith(_NEEDLESS):
            warnings.warn(f"the compile flag {word!r} is ignored", stacklevel=4)
