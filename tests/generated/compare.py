"""Runs a generated program on several targets, and describes how any differs from "cpu"."""

import linecache
import re
import traceback
import warnings
from dataclasses import dataclass

import torch

import tilewright as tw
from tilewright.compiler.targets import Target
from tilewright.errors import ResourceError

from .draft import SHARED_BUDGET
from .programs import source


@dataclass(frozen=True)
class Outcome:
    """`fault` is empty if all went well, and otherwise reads alike for faults of one kind."""

    seed: int
    target: str
    fault: str = ""
    detail: str = ""
    features: tuple = ()
    fits: bool = True


def default_targets():
    if not torch.cuda.is_available():
        return ["sim", "sim -arch=sm_80"]
    return ["cuda", "cuda -arch=sm_90"] if torch.cuda.get_device_capability() == (9, 0) else ["cuda"]


def can_run(target):
    """For a chip that this machine does not have, a program is only compiled."""
    asked = Target.parse(target)
    if asked.kind != "cuda":
        return True
    return torch.cuda.is_available() and (not asked.chip or asked.chip.capability == torch.cuda.get_device_capability())


def _is_too_large(error, target):
    """Whether the chip has less shared memory than a generated program may ask for, and that is why it is refused."""
    chip = Target.parse(target).chip
    return isinstance(error, ResourceError) and chip is not None and chip.shared_bytes < SHARED_BUDGET


def load(text, name):
    """Runs a script as a module, and gives its names."""
    filename, names = f"<{name}>", {"__name__": name}
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    with warnings.catch_warnings(action="error"):
        exec(compile(text, filename, "exec"), names)
    return names


def difference(got, want):
    """Where two runs disagree, or an empty string."""
    for name, expected in want.items():
        wrong = (got[name] != expected).nonzero().flatten()
        if len(wrong):
            first = int(wrong[0])
            values = f"{got[name][first]:g} in place of {expected[first]:g}"
            return f"`{name}` differs in {len(wrong)} elements, first at {first} of its storage: {values}"
    return ""


def _failure(seed, target, error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    headline = re.sub(r"`[^`]*`|0x[0-9a-f]+|\d+", "_", str(error).partition("\n")[0])[:100]
    fault = f"{type(error).__name__} in {where.name}: {headline}"
    return Outcome(seed, target, fault, "".join(traceback.format_exception(error, limit=-3)))


def _features(kernel):
    text = kernel.get_kernel_source()
    return tuple(name for name in ("wgmma", "tma", "mma", "copy_async") if re.search(rf"(?<![a-z]){name}", text))


def outcomes(seed, targets):
    """The outcome on "cpu", and then on each other target. Nothing follows a failure on "cpu"."""
    try:
        script = load(source(seed), f"seed {seed}")
        want = script["run"](tw.compile(script["main"], target="cpu"))
    except Exception as error:
        yield _failure(seed, "cpu", error)
        return
    yield Outcome(seed, "cpu")
    for target in targets:
        try:
            kernel = tw.compile(script["main"], target=target)
            detail = difference(script["run"](kernel), want) if can_run(target) else ""
            yield Outcome(seed, target, "wrong result" if detail else "", detail, _features(kernel))
        except Exception as error:
            yield Outcome(seed, target, fits=False) if _is_too_large(error, target) else _failure(seed, target, error)
