"""The template of a convolution on the tensor cores: a dense implicit GEMM, or the halo kernel where that is faster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.backends.cuda.chips import Feature
from tilewright.ir.size import ceil_div, constant, is_narrow, round_up
from tilewright.kernels.conv.halo import HALO, HaloSchedule, emit_halo_conv, reuses_pixels
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.window import Window
from tilewright.kernels.core.access import is_aligned
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.schedules import Schedules, by_class
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.gemm.dense import is_k_major
from tilewright.kernels.gemm.heuristics import tile_k_for
from tilewright.kernels.gemm.template import Gemm


@dataclass(frozen=True)
class Convolution(Gemm):
    """Its `window` is `Patches`."""

    @property
    def _window(self) -> Window:
        assert isinstance(self.window, Patches)
        return self.window.window

    def _halo_schedules(self, arguments: Arguments, machine: Machine) -> Iterator[HaloSchedule]:
        (a, b), size = arguments.operands, self.dtype.itemsize
        is_fast = size == 2 or (self.dtype == torch.float32 and machine.allows_tf32(convolution=True))
        is_plain = is_aligned(a) and is_aligned(b) and not arguments.epilogues[0].reductions
        is_plain &= is_narrow(self._window.pixels(a.shape))
        if not (machine.has(Feature.WGMMA | Feature.TMA) and is_fast and is_plain and reuses_pixels(self._window)):
            return
        n, channels, taps = constant(b.shape[2]), constant(b.shape[3]), self._window.size[-1]
        tile_n, widest = round_up(ceil_div(n, ceil_div(n, 160)), 8 if is_k_major(b) else 16), tile_k_for(channels, size)
        for tile_m, threads in ((64, 128), (128, 256), (192, 384), (256, 256), (256, 512)):
            for tile_k in (widest, widest // 2)[: 1 + (widest * size == 128)]:
                stage = (tile_m + 2 * HALO + taps * tile_n) * tile_k * size
                registers = tile_m * (tile_n + min(taps, 3) * tile_k * size // 4) // threads + 16
                if 3 * stage + 20_000 <= machine.shared_bytes and registers <= {512: 112, 384: 152}.get(threads, 232):
                    yield HaloSchedule(tile_m, tile_n, tile_k, threads)
                    break

    def schedules(self, arguments: Arguments, machine: Machine) -> Sequence[Schedules[Any]]:
        dense, halos = super().schedules(arguments, machine), list(self._halo_schedules(arguments, machine))
        (a, b), taps = arguments.operands, self._window.size[-1]
        m = self._window.pixels(a.shape) * b.shape[0]
        if not halos or b.shape[2] > 96:
            return dense

        def best(m: int) -> Schedules[Any]:
            def cost(x: HaloSchedule) -> tuple[float, int]:
                return ceil_div(m, x.tile_m * machine.sms) * (x.tile_m + 64 + taps * x.tile_n / 2), -x.threads

            return dense[0] if m <= 48 * machine.sms else min(halos, key=cost)

        first = by_class(m, [rows * machine.sms for rows in (48, 128, 256)], best)
        return list(dict.fromkeys([first, *halos, *dense])) if isinstance(m, int) else [first]

    def emit(self, queue: Queue, arguments: Arguments, schedule: Any) -> None:
        if isinstance(schedule, HaloSchedule):
            emit_halo_conv(queue, arguments, self._window, schedule)
        else:
            super().emit(queue, arguments, schedule)
