"""What the library needs to know of a target in order to choose its tiles."""

from dataclasses import dataclass, replace

import torch

from tilewright.backends.cuda.chips import Chip, Feature, Rates
from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError
from tilewright.ir.size import Size, lookup
from tilewright.runtime import driver


@dataclass(frozen=True)
class Machine:
    """`sms` blocks run at once, and each may have `shared_bytes`. The simulator stands for a whole GPU."""

    target: Target
    device: torch.device
    sms: int
    shared_bytes: int
    rates: Rates

    @staticmethod
    def find(target: str, device: torch.device) -> "Machine":
        """The machine that runs `target` on tensors on `device`. Meta tensors plan for a chip that is not there."""
        resolved = Target.parse(target).resolve(device)
        wanted = "cuda" if resolved.kind == "cuda" else "cpu"
        if device.type not in (wanted, "meta"):
            raise ArgumentError(f'the tensors are on device {device}, but target "{target}" takes {wanted} tensors')
        if resolved.chip is None:
            return Machine(resolved, device, sms=16, shared_bytes=1 << 20, rates=Rates())
        rates = _rates_of(device, resolved.chip.rates) if device.type == "cuda" else resolved.chip.rates
        return Machine(resolved, device, resolved.chip.sms, resolved.chip.shared_bytes, rates)

    @property
    def is_cpu(self) -> bool:
        return self.target.chip is None

    @property
    def is_cross(self) -> bool:
        """Whether the tensors are on the host, and the kernels for a GPU that need not be there."""
        return self.target.kind == "cuda" and self.device.type == "cpu"

    @property
    def chip(self) -> Chip:
        """The GPU's description. The CPU has none."""
        assert self.target.chip is not None
        return self.target.chip

    def has(self, features: Feature) -> bool:
        return not self.is_cpu and self.chip.has(features)

    def allows_tf32(self, *, convolution: bool = False) -> bool:
        """Whether PyTorch itself would multiply float32 as TF32 here."""
        switch = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
        is_able = (self.device.type == "cuda" or self.is_cross) and self.has(Feature.BF16)
        return is_able and switch.fp32_precision == "tf32"


def _rates_of(device: torch.device, typical: Rates) -> Rates:
    """Cards of one chip differ in their memory. Two digits are enough, and let like cards share their plans."""
    index = driver.current_device() if device.index is None else device.index
    bandwidth, cycles = driver.memory_bandwidth(index), driver.clock_hertz(index) * driver.multiprocessors(index)
    return replace(typical, dram_bytes=float(f"{bandwidth / cycles:.2g}")) if bandwidth and cycles else typical


def power_of_two(value: int) -> int:
    """The least power of two that is `value` or more."""
    return 1 << max(value - 1, 0).bit_length()


def power_of_two_up_to(size: Size, most: int) -> Size:
    """`power_of_two` of a size that may be symbolic, or `most`, which is a power of two, if that is less."""
    powers = [1 << k for k in range(most.bit_length())]
    return lookup(size, powers[:-1], powers)
