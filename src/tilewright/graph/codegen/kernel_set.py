"""The kernels of a plan, which are built as its shapes come to need them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.executor.executable import Kernel
from tilewright.graph.codegen.build import build_all, build_variants
from tilewright.ir.expr import Buffer
from tilewright.ir.program import Program
from tilewright.kernels.core.launch import KernelSpec, build
from tilewright.runtime.launcher import always_irregular, used_by, written_by


@dataclass(frozen=True)
class Interface:
    """All that linking needs of a kernel. `program` has no body, and `aligned` tensors may be irregular."""

    program: Program
    aligned: tuple[Buffer, ...]
    written: tuple[Buffer, ...]

    @staticmethod
    def of(kernel: JITKernel, target: Target) -> "Interface":
        program = kernel.program
        assert not program.on_chip_sizes
        declared_empty = [program.arguments[position] for position in always_irregular(program)]
        used = () if kernel._builds.takes_any_tensor(target) else used_by(program)
        written = tuple(tensor for tensor in program.tensors if tensor in written_by(program))
        return Interface(replace(program, kernels=()), tuple(x for x in used if x not in declared_empty), written)


class Variant(NamedTuple):
    """`irregular` is as in `CudaOptions`."""

    spec: KernelSpec
    irregular: frozenset[int] = frozenset()


class KernelSet:
    """`interfaces` and `variants` have what is built. Indexing gives a spec's kernel object, with its report."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.interfaces: dict[KernelSpec, Interface] = {}
        self.variants: dict[Variant, Kernel] = {}
        self._objects: dict[KernelSpec, JITKernel] = {}
        self._tried: set[Variant] = set()

    def __getitem__(self, spec: KernelSpec) -> JITKernel:
        return self._objects.get(spec) or self._objects.setdefault(spec, build(spec, self.target))

    def build(self, needed: Collection[Variant], hoped: Iterable[Variant] = ()) -> bool:
        """Builds them side by side, and says whether there were any. Only one that is `needed` raises if it fails."""
        hoped = [each for each in hoped if each not in self._tried]
        wanted = list(dict.fromkeys((*needed, *hoped)))
        new = (spec for spec, _ in wanted if spec not in self._objects)
        self._objects |= build_all(new, self.target, skip_failures=bool(hoped))
        jobs = {each: self._objects[each.spec] for each in wanted if each.spec in self._objects}
        built = build_variants([(kernel, each.irregular) for each, kernel in jobs.items()], self.target)
        for variant in dict.fromkeys(
            (*needed, *(each for each, is_built in zip(jobs, built, strict=True) if is_built))
        ):
            kernel = self[variant.spec]
            self.variants[variant] = kernel._builds.executable(self.target, variant.irregular)
            if variant.spec not in self.interfaces:
                self.interfaces[variant.spec] = Interface.of(kernel, self.target)
        self._tried.update(hoped)
        return bool(wanted)
