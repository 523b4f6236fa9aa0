"""What an engine runs."""

from dataclasses import dataclass, field

from tilewright.compiler.kernel import JITKernel
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep


@dataclass(frozen=True)
class KernelCall:
    """One launch. `operators` are the module's operators that it stands for, and `kernel.report()` tells the rest."""

    name: str
    operators: tuple[str, ...]
    kernel: JITKernel = field(repr=False)


@dataclass(frozen=True)
class EngineReport:
    """`kernels` are a call's launches in order, and `fallbacks` the operators that it leaves to PyTorch.

    `derived` names the weights that each call rearranges. `arena_bytes` holds all intermediates.
    """

    target: str
    kernels: tuple[KernelCall, ...]
    fallbacks: tuple[str, ...]
    derived: tuple[str, ...]
    arena_bytes: int

    @staticmethod
    def of(plan: Plan) -> "EngineReport":
        kernels = ((plan.kernels[step.spec], step.operators) for step in plan.launches)
        return EngineReport(
            str(plan.machine.target),
            tuple(KernelCall(kernel.program.name, operators, kernel) for kernel, operators in kernels),
            tuple(step.node.name for step in plan.steps.run if isinstance(step, ExternStep) and step.node.reason),
            tuple(plan.steps.derived),
            plan.executor.instance().arena.bytes,
        )

    def __str__(self) -> str:
        distinct = len({id(call.kernel) for call in self.kernels})
        lines = [
            f"{len(self.kernels)} launches of {distinct} kernels on {self.target}, {self.arena_bytes / 2**20:.1f} MiB"
        ]
        lines += [f"  {call.name:16} {', '.join(call.operators)}" for call in self.kernels]
        lines += [
            f"{label}: {', '.join(names)}"
            for label, names in (("in PyTorch", self.fallbacks), ("rearranges", self.derived))
            if names
        ]
        return "\n".join(lines)
