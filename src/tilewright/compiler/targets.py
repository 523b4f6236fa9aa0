"""Where a kernel runs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch

from tilewright.backends.cuda.chips import CHIPS, Chip, Feature
from tilewright.errors import ArgumentError, ToolchainError
from tilewright.runtime import driver

Kind = Literal["auto", "cuda", "cpu", "sim"]
TargetLike: TypeAlias = "str | Mapping[str, str] | Target | None"

TARGET_VARIABLE = "TILEWRIGHT_TARGET"
_KINDS: dict[str, Kind] = {"auto": "auto", "cuda": "cuda", "cpu": "cpu", "sim": "sim", "llvm": "cpu", "c": "cpu"}
_FEATURES = {name.lower(): feature for name, feature in Feature.__members__.items()}
_GRAMMAR = re.compile(r"\s*(\w+)(?:\s+--?arch[= ](\w+)(?:\s+--?without[= ]([\w,]+))?(?:\s+--?sms[= ]([1-9]\d*))?)?\s*")


@dataclass(frozen=True)
class Target:
    kind: Kind
    chip: Chip | None = None

    def __str__(self) -> str:
        if self.chip is None:
            return self.kind
        listed = CHIPS[self.chip.arch]
        without = ",".join(name for name, each in _FEATURES.items() if listed.has(each) and not self.chip.has(each))
        text = f"{self.kind} -arch={listed.arch}" + f" -without={without}" * bool(without)
        return text + f" -sms={self.chip.sms}" * (self.chip.sms != listed.sms)

    @staticmethod
    def parse(target: TargetLike) -> "Target":
        """Reads "cuda", "sim -arch=sm_80", "cuda -arch=sm_90a -without=wgmma,clusters -sms=114", or a mapping.

        A mapping is like {"kind": "cuda", "arch": "sm_89"}. A target in the environment replaces "auto" and "cuda".
        If that one needs no GPU, a chip that is named is simulated.
        """
        if isinstance(target, Target):
            return target
        asked, chosen = Target._read(target), Target._read(os.environ.get(TARGET_VARIABLE) or None)
        if chosen.kind == "auto" or asked.kind in ("cpu", "sim"):
            return asked
        return Target("cuda" if chosen.kind == "cuda" else "sim", asked.chip) if asked.chip else chosen

    @staticmethod
    def _read(target: TargetLike) -> "Target":
        text = "auto" if target is None else str(target)
        if isinstance(target, Mapping):
            options = (f" -{key}={target[key]}" for key in ("arch", "without", "sms") if key in target)
            text = str(target.get("kind")) + "".join(options)
        found = _GRAMMAR.fullmatch(text)
        if not found or found[1] not in _KINDS or (found[2] and found[1] not in ("cuda", "sim")):
            raise ArgumentError(
                f"unknown target {target!r}",
                help='the targets are "auto", "cuda", "cpu" and "sim"; "cuda -arch=sm_89" picks a chip, '
                'and "cuda -arch=sm_90a -without=wgmma" holds it to fewer features',
            )
        kind, arch = _KINDS[found[1]], found[2]
        if arch is None:
            return Target(kind)
        try:
            chip = CHIPS.get(arch) or CHIPS[arch.rstrip("af")]
        except KeyError:
            raise ToolchainError(f"unknown chip {arch}", note=f"the listed chips are {', '.join(CHIPS)}") from None
        for name in filter(None, (found[3] or "").lower().split(",")):
            if name not in _FEATURES:
                raise ArgumentError(f"unknown feature {name!r}", note=f"the features are {', '.join(_FEATURES)}")
            chip = chip.without(_FEATURES[name])
        return Target(kind, replace(chip, sms=int(found[4] or chip.sms)))

    def resolve(self, device: torch.device | None = None) -> "Target":
        """This target with nothing left open, for tensors on `device` if that is known. A GPU gives its SM count."""
        kind = self.kind
        if kind == "auto":
            kind = "cuda" if (driver.has_gpu() if device is None else device.type == "cuda") else "cpu"
        if kind != "cuda":
            return Target(kind, self.chip or (CHIPS["sm_90a"] if kind == "sim" else None))
        gpu = device if device is not None and device.type == "cuda" else None
        if self.chip and (gpu is None or self.chip.sms != CHIPS[self.chip.arch].sms):
            return self
        driver.require_gpu()
        index = driver.current_device() if gpu is None or gpu.index is None else gpu.index
        return Target(kind, replace(self.chip or driver.chip(index), sms=driver.multiprocessors(index)))
