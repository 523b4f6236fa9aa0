"""What the compiler made of a program."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.backends.cuda.module import Allocation, Launch
from tilewright.errors import Remark
from tilewright.runtime.nvrtc import Usage


@dataclass(frozen=True)
class KernelReport:
    """One `T.Kernel`. Registers are per thread at launch; `serialised` is what ptxas said if it serialised a wgmma."""

    name: str
    threads: int
    instructions: tuple[str, ...]
    schedule: tuple[str, ...]
    registers: int
    shared_bytes: int
    allocations: tuple[Allocation, ...]
    spill_bytes: int
    stack_bytes: int
    serialised: tuple[str, ...]
    remarks: tuple[Remark, ...]

    @staticmethod
    def of(launch: Launch, usage: Usage) -> "KernelReport":
        return KernelReport(
            name=launch.name,
            threads=launch.threads,
            instructions=launch.instructions,
            schedule=launch.schedule,
            shared_bytes=launch.shared_bytes,
            allocations=launch.allocations,
            remarks=launch.remarks,
            **vars(usage),
        )

    def rows(self) -> Iterator[tuple[str, str]]:
        buffers = ", ".join(f"{each.name} {_size(each.bytes)}" for each in self.allocations)
        yield "kernel", f"{self.name}, {self.threads} threads"
        yield "instructions", ", ".join(self.instructions) or "scalar"
        yield from (("schedule" * (not index), line) for index, line in enumerate(self.schedule))
        yield "registers", str(self.registers)
        yield "shared memory", _size(self.shared_bytes) + f" ({buffers})" * bool(buffers)
        yield "spills", _size(self.spill_bytes) if self.spill_bytes else "none"
        yield from [("stack frame", _size(self.stack_bytes))] * bool(self.stack_bytes)
        yield from (("serialised", remark) for remark in self.serialised)
        for remark in self.remarks:
            yield "remark", remark.message
            if remark.span:
                yield "", f"--> {remark.span}  {remark.span.text}".rstrip()


@dataclass(frozen=True, repr=False)
class Report:
    """A program's kernels on a GPU; target "cpu" has none. The properties gather them, or give the greatest."""

    name: str
    target: str
    kernels: tuple[KernelReport, ...] = ()

    @property
    def instructions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each for kernel in self.kernels for each in kernel.instructions))

    @property
    def schedule(self) -> tuple[str, ...]:
        return tuple(each for kernel in self.kernels for each in kernel.schedule)

    @property
    def registers(self) -> int:
        return max((kernel.registers for kernel in self.kernels), default=0)

    @property
    def shared_bytes(self) -> int:
        return max((kernel.shared_bytes for kernel in self.kernels), default=0)

    @property
    def spill_bytes(self) -> int:
        return max((kernel.spill_bytes for kernel in self.kernels), default=0)

    @property
    def stack_bytes(self) -> int:
        return max((kernel.stack_bytes for kernel in self.kernels), default=0)

    @property
    def serialised(self) -> tuple[str, ...]:
        return tuple(each for kernel in self.kernels for each in kernel.serialised)

    @property
    def remarks(self) -> tuple[Remark, ...]:
        return tuple(each for kernel in self.kernels for each in kernel.remarks)

    def __repr__(self) -> str:
        rows = [row for kernel in self.kernels for row in kernel.rows()] or [("code", "C++, with blocks in parallel")]
        return "\n".join([f"{self.name} on {self.target}", *(f"  {label:15}{text}" for label, text in rows)])


def _size(count: int) -> str:
    return f"{count / 1024:.4g} KiB" if count >= 1024 else f"{count} B"
