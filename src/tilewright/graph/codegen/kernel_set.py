"""The kernels of a plan, which are built as its shapes come to need them, and kept in the disk cache.

An entry has machine code and launch descriptions, so a kernel comes back with no program being traced or read.
"""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.compiler.workers import pool
from tilewright.errors import TilewrightError
from tilewright.executor.executable import Kernel
from tilewright.graph.codegen.build import Builder, build_all, build_variants
from tilewright.graph.codegen.recorder import Foresee
from tilewright.graph.codegen.storing import is_storing, stored
from tilewright.ir.expr import Buffer, Expr
from tilewright.ir.memo import memoised
from tilewright.ir.program import Program
from tilewright.kernels.core.launch import KernelSpec, build
from tilewright.runtime import cache, nvrtc
from tilewright.runtime.launcher import always_irregular, irregular_if, used_by, written_by


@dataclass(frozen=True)
class Built:
    """All that linking needs of a kernel. `program` has no body, and `aligned` tensors may be irregular.

    `variants` are by their irregular arguments, as in `CudaOptions`.
    """

    program: Program
    aligned: tuple[Buffer, ...]
    written: tuple[Buffer, ...]
    variants: dict[frozenset[int], Kernel] = field(default_factory=dict)

    @memoised
    def irregular_if(self) -> dict[Buffer, list[Expr]]:
        return {tensor: irregular_if(tensor) for tensor in self.aligned}

    @staticmethod
    def of(kernel: JITKernel, target: Target) -> "Built":
        program = kernel.program
        assert not program.on_chip_sizes
        declared_empty = [program.arguments[position] for position in always_irregular(program)]
        used = () if kernel._builds.takes_any_tensor(target) else used_by(program)
        written = tuple(tensor for tensor in program.tensors if tensor in written_by(program))
        return Built(replace(program, kernels=()), tuple(x for x in used if x not in declared_empty), written)


class Variant(NamedTuple):
    spec: KernelSpec
    irregular: frozenset[int] = frozenset()


_in_use: WeakValueDictionary[tuple[KernelSpec, Target], Built] = WeakValueDictionary()


class KernelSet:
    """Indexing gives a spec's kernel object, with its report.

    `pickles` name specs in the cache. Equal specs may pickle differently, so a stored plan brings its own.
    """

    def __init__(self, target: Target, pickles: Mapping[KernelSpec, bytes] | None = None) -> None:
        self.target, self.built = target, dict[KernelSpec, Built]()
        self._pickles: dict[KernelSpec, bytes | None] = dict(pickles or {})
        self._objects: dict[KernelSpec, JITKernel] = {}
        self._tried: set[Variant] = set()
        if target.kind == "cuda":  # A later shape must not wait even for these.
            self._restore(pickles or ())

    def __getitem__(self, spec: KernelSpec) -> JITKernel:
        return self._objects.get(spec) or self._objects.setdefault(spec, build(spec, self.target))

    def build(self, needed: Collection[Variant], hoped: Iterable[Variant] = ()) -> bool:
        """Builds them side by side, and says whether there were any. Only one that is `needed` raises if it fails."""
        hoped = [each for each in hoped if each not in self._tried]
        self._tried.update(hoped)
        wanted = dict.fromkeys((*needed, *hoped))
        self._restore(spec for spec, _ in wanted)
        lacking = [x for x in wanted if x.spec not in self.built or x.irregular not in self.built[x.spec].variants]
        new = (spec for spec, _ in lacking if spec not in self._objects)
        self._objects |= build_all(new, self.target, skip_failures=bool(hoped))
        traced = [each for each in lacking if each.spec in self._objects]
        outcomes = build_variants([(self._objects[spec], irregular) for spec, irregular in traced], self.target)
        kept = {*needed, *(each for each, has_built in zip(traced, outcomes, strict=True) if has_built)}
        for variant in (each for each in lacking if each in kept):
            self._add(*variant)
        return bool(wanted)

    @contextmanager
    def building_early(self, count: int) -> Iterator[Foresee | None]:
        """Gives a function that starts one of about `count` kernels, so that workers build while a plan is lowered.

        Other sets find them for as long as this one lives. One that fails is left for whoever needs it to report.
        """
        if not (self.target.kind == "cuda" and pool.is_worth_workers(count)):
            yield None
            return
        pool.start_early(count)

        def start(spec: KernelSpec) -> None:
            if Variant(spec) not in self._tried:
                self._tried.add(Variant(spec))
                self._restore([spec])
                with suppress(TilewrightError):
                    if spec not in self.built:
                        builder.start(spec)

        with closing(Builder(self.target, count)) as builder:
            yield start
            self._objects |= builder.finish((), skip_failures=True)

    def _add(self, spec: KernelSpec, irregular: frozenset[int]) -> None:
        kernel = self[spec]
        if spec not in self.built:
            self.built[spec] = _in_use.setdefault((spec, self.target), Built.of(kernel, self.target))
        built = self.built[spec]
        built.variants[irregular] = kernel._builds.executable(self.target, irregular)
        if (key := self._key(spec)) and (content := stored(replace(built, variants=dict(built.variants)))):
            cache.store(key, content)

    def _restore(self, specs: Iterable[KernelSpec]) -> None:
        for spec in (spec for spec in specs if spec not in self.built):
            if found := _in_use.get((spec, self.target)):
                self.built[spec] = found
            elif (key := self._key(spec)) and (content := cache.load(key)):
                self.built[spec] = _in_use.setdefault((spec, self.target), pickle.loads(content))

    def _key(self, spec: KernelSpec) -> tuple[str, ...] | None:
        """The simulator needs the whole program. A kernel's messages have the paths of its source."""
        if self.target.kind == "sim" or not is_storing():
            return None
        if spec not in self._pickles:
            self._pickles[spec] = stored(spec)
        if (content := self._pickles[spec]) is None:
            return None
        compiler = nvrtc.release() if self.target.kind == "cuda" else ""
        return "kernel", cache.package_digest(), __file__, str(self.target), compiler, content.hex()
