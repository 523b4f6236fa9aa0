"""What an engine runs."""

from dataclasses import dataclass, field

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep
from tilewright.ir.memo import memoised
from tilewright.kernels.core.launch import KernelSpec, build


@dataclass(frozen=True)
class KernelCall:
    """One launch. It stands for the `operators` of the submodule `layer`, and `kernel.report()` tells the rest."""

    name: str
    operators: tuple[str, ...]
    layer: str
    spec: KernelSpec = field(repr=False)
    target: Target = field(repr=False)

    @memoised
    def kernel(self) -> JITKernel:
        return build(self.spec, self.target)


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
        """At the plan's latest shape."""
        built, target = plan.kernels.built, plan.machine.target
        return EngineReport(
            str(target),
            tuple(KernelCall(built[x.spec].program.name, x.operators, x.layer, x.spec, target) for x in plan.launches),
            tuple(step.node.name for step in plan.steps.run if isinstance(step, ExternStep) and step.node.reason),
            tuple(plan.steps.derived),
            plan.instance.arena_bytes,
        )

    def __str__(self) -> str:
        count, distinct = len(self.kernels), len({call.spec for call in self.kernels})
        launches = f"{count} launch{'es' * (count != 1)} of {distinct} kernel{'s' * (distinct != 1)}"
        lines = [f"{launches} on {self.target}, {self.arena_bytes / 2**20:.1f} MiB"]
        lines += [
            f"  {call.name:16} {', '.join(call.operators)}" + f" in {call.layer}" * bool(call.layer)
            for call in self.kernels
        ]
        lines += [
            f"{label}: {', '.join(names)}"
            for label, names in (("in PyTorch", self.fallbacks), ("rearranges", self.derived))
            if names
        ]
        return "\n".join(lines)
