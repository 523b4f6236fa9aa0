"""Tilewright: a GPU compiler for deep learning."""

import importlib as _importlib
import logging as _logging
from pathlib import Path as _Path
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tilewright import language
from tilewright.compiler.jit import jit
from tilewright.compiler.kernel import JITKernel, compile, par_compile
from tilewright.compiler.options import PassConfigKey
from tilewright.compiler.tuning.autotuner import autotune
from tilewright.compiler.tuning.supply import TensorSupplyType
from tilewright.errors import TilewrightError
from tilewright.runtime.cache import disable_cache, enable_cache, is_cache_enabled

if _TYPE_CHECKING:
    from tilewright.executor.saved.engine import load_engine
    from tilewright.graph.engine.engine import compile_model
    from tilewright.integrations.accelerate.modules import accelerate, engines, from_pretrained
    from tilewright.integrations.tilelang.math import cdiv, next_power_of_2

__version__ = "0.1.0"
__all__ = [
    "JITKernel",
    "PassConfigKey",
    "TensorSupplyType",
    "TilewrightError",
    "accelerate",
    "autotune",
    "cdiv",
    "compile",
    "compile_model",
    "disable_cache",
    "enable_cache",
    "engines",
    "from_pretrained",
    "is_cache_enabled",
    "jit",
    "language",
    "load_engine",
    "next_power_of_2",
    "par_compile",
    "set_log_level",
]

# Names that are imported on first use, for the sake of start-up time, and the modules that hold them.
_LAZY = {
    "accelerate": "tilewright.integrations.accelerate.modules",
    "compile_model": "tilewright.graph.engine.engine",
    "engines": "tilewright.integrations.accelerate.modules",
    "from_pretrained": "tilewright.integrations.accelerate.modules",
    "load_engine": "tilewright.executor.saved.engine",
    "cdiv": "tilewright.math",
    "next_power_of_2": "tilewright.math",
    "DataType": "tilewright.tvm",
    "Profiler": "tilewright.profiler",
    "lower": "tilewright.engine",
}

# TileLang's modules, such as `tilewright.testing`, are kept together in a folder of their own.
_TILELANG_MODULES = _Path(__file__).parent / "integrations" / "tilelang"
__path__.append(str(_TILELANG_MODULES))


def __getattr__(name: str) -> _Any:
    if name in _LAZY:
        return globals().setdefault(name, getattr(_importlib.import_module(_LAZY[name]), name))
    if not name.startswith("_") and name in (path.stem for path in _TILELANG_MODULES.iterdir()):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def set_log_level(level: str | int) -> None:
    """At "INFO", each compile is logged. The default is "WARNING"."""
    log = _logging.getLogger(__name__)
    log.setLevel(level.upper() if isinstance(level, str) else level)
    if not log.hasHandlers():
        log.addHandler(_logging.StreamHandler())
