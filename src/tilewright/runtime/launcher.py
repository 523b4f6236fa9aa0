"""The function that a kernel's caller calls, generated as Python source from the program's signature.

It checks every argument, reads the run-time sizes, allocates the outputs, and runs the variant of the program that
suits the tensors' alignment. In the source, `a3` is argument 3 of `program.arguments`, and `p3` its address.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any, Literal

import torch

from tilewright.errors import ArgumentError
from tilewright.ir.dtypes import INT32, INT64, STORED_NAMES, DType
from tilewright.ir.expr import ZERO, AddressParameter, Buffer, Const, Expr, Var, call, dense_strides
from tilewright.ir.printer import python_text
from tilewright.ir.program import Program, ordinary_range
from tilewright.ir.simplify import bounds
from tilewright.ir.stmt import Atomic, Evaluate, Let, Store, effects_of
from tilewright.ir.symbols import Reading, even_sizes, readings
from tilewright.ir.visit import variables_in, walk
from tilewright.runtime import driver
from tilewright.runtime.arguments import Arguments, is_array, limits
from tilewright.torch_private import increment_version

DeviceKind = Literal["cuda", "cpu"]
Select = Callable[[int, frozenset[int]], Callable[..., object]]
ALIGNMENT = 16
_DTYPES = {f"torch_{name}": DType(name).as_torch() for name in STORED_NAMES}


class Launcher:
    """Calls a program on tensors of one kind of device.

    `call` takes `inputs`, the parameters that are not `outputs`. `select(device, irregular)` gives each thread the
    function that does the work (see `CudaOptions` for `irregular`); on "cuda" that is handed addresses for tensors.
    `elsewhere(given)` answers a call that has a tensor on another device.
    With `poison`, outputs start out as NaN or -1, which exposes what a kernel fails to write.
    With `checks_overlap`, `call` finds the tensors that share memory with one that is written.
    """

    def __init__(
        self,
        program: Program,
        outputs: Sequence[int],
        kind: DeviceKind,
        select: Select,
        elsewhere: Callable[[Sequence[object]], object],
        poison: bool = False,
        checks_overlap: bool = False,
    ) -> None:
        writer = _Writer(program, outputs, kind, checks_overlap)
        empty = driver.empty_strided if kind == "cuda" else _empty_on_host
        self.kind, self.inputs, self.source = kind, writer.inputs, writer.source()
        self.arguments = Arguments(program, writer.inputs, writer.origins, writer.written)
        scope: dict[str, Any] = {
            **_DTYPES,
            "Tensor": torch.Tensor,
            "arguments": self.arguments,
            "elsewhere": elsewhere,
            "is_array": is_array,
            "increment_version": increment_version,
            "local": _PerThread(select),
            "current_device": driver.current_device,
            "device_of": _device_of,
            "on_device": torch.cuda.device,
            "empty": (lambda *layout: _poisoned(empty(*layout))) if poison else empty,
        }
        exec(compile(self.source, f"<launcher of {program.name}>", "exec"), scope)
        self.call: Callable[..., Any] = scope["call"]


def describer(program: Program, outputs: Sequence[int]) -> Callable[..., tuple[Any, ...]]:
    """`describe(empty, *given)` gives the values of `program.arguments` for a call, whose sizes may be symbolic.

    It checks only ranks. `empty(shape, strides, dtype)` makes each tensor that the call would allocate.
    """
    writer = _Writer(program, outputs, "cpu")
    source, arguments = writer.description(), Arguments(program, writer.inputs, writer.origins, writer.written)
    scope: dict[str, Any] = {**_DTYPES, "arguments": arguments, "min": torch.sym_min, "max": torch.sym_max}
    exec(compile(source, f"<sizes of {program.name}>", "exec"), scope)
    describe: Callable[..., tuple[Any, ...]] = scope["describe"]
    return describe


def always_irregular(program: Program) -> frozenset[int]:
    """The arguments that are irregular in every call, because they are declared empty."""
    return frozenset(program.arguments.index(tensor) for tensor in used_by(program) if ZERO in tensor.shape)


def irregular_if(tensor: Buffer) -> list[Expr]:
    """A tensor is irregular (see `CudaOptions`) if any of these is not zero, or if its address is not aligned."""
    empty = [call("not", extent) for extent in tensor.shape if not isinstance(extent, Const)]
    period = ALIGNMENT // tensor.dtype.bytes
    return empty + [stride % period for stride in tensor.strides[:-1] if not isinstance(stride, Const)]


def written_by(program: Program) -> frozenset[Buffer]:
    return effects_of([stmt for kernel in program.kernels for stmt in kernel.body]).writes


class _Variants(dict[tuple[int, int], Callable[..., object]]):
    """Functions by device and by a mask of the irregular arguments."""

    def __init__(self, select: Select) -> None:
        self._select = select

    def __missing__(self, key: tuple[int, int]) -> Callable[..., object]:
        device, mask = key
        self[key] = self._select(device, frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1))
        return self[key]


class _PerThread(threading.local):
    def __init__(self, select: Select) -> None:
        self.variants = _Variants(select)


def _device_of(given: Iterable[Any]) -> int:
    driver.require_gpu()
    tensors = (value for value in given if isinstance(value, torch.Tensor))
    return next((tensor.get_device() for tensor in tensors), int(driver.current_device()))


def _empty_on_host(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _poisoned(tensor: torch.Tensor) -> torch.Tensor:
    storage: Any = tensor.untyped_storage()
    storage.fill_(1 if tensor.dtype is torch.bool else 0xFF)
    return tensor


def used_by(program: Program) -> list[Buffer]:
    return [tensor for tensor in program.tensors if any(tensor in kernel.buffers for kernel in program.kernels)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _is_dense(tensor: Buffer) -> bool:
    return tensor.strides == dense_strides(tensor.shape)


def _solution(reading: Reading, index: int) -> str:
    """Python for the value of its symbol, read from the argument at `index`."""
    found = Var("found", INT64)
    source = f"{'strides' if reading.is_stride else 'shape'}{index}[{reading.axis}]"
    return python_text(reading.solved(found), {found: source})


class _Writer:
    def __init__(
        self, program: Program, outputs: Sequence[int], kind: DeviceKind, checks_overlap: bool = False
    ) -> None:
        self.program, self.outputs, self.on_gpu = program, outputs, kind == "cuda"
        self.checks_overlap = checks_overlap and not any(kernel.may_overlap for kernel in program.kernels)
        self.index = {argument: index for index, argument in enumerate(program.arguments)}
        self.names = {argument: f"a{index}" for argument, index in self.index.items() if isinstance(argument, Var)}
        self.inputs = [param for index, param in enumerate(program.params) if index not in outputs]
        self.used = used_by(program)
        self.written = written_by(program)
        # Those that may be None come last, so that sizes are read from the others where possible.
        self.given = sorted((each for each in self.inputs if isinstance(each, Buffer)), key=self.is_optional)
        self.allocated = [tensor for tensor in program.tensors if tensor not in self.inputs]
        self.origins: dict[Var, Buffer] = {}

    def is_optional(self, tensor: Buffer) -> bool:
        return tensor in self.inputs and tensor not in self.used

    def text(self, size: Expr) -> str:
        try:
            return python_text(size, self.names)
        except LookupError:
            raise ArgumentError(
                f"a tensor of `{self.program.name}` has a size that cannot be computed from the arguments",
                self.program.span,
            ) from None

    def tuple_text(self, sizes: Iterable[Expr]) -> str:
        return f"({''.join(f'{self.text(size)}, ' for size in sizes)})"

    def if_given(self, tensor: Buffer, lines: Iterable[str]) -> list[str]:
        heading = f"if a{self.index[tensor]} is not None:"
        return [heading, *_indented(lines)] if self.is_optional(tensor) else list(lines)

    def source(self) -> str:
        checks = [
            *(line for tensor in self.given for line in self.if_given(tensor, self.inspect(tensor))),
            *(line for var in self.inputs if isinstance(var, Var) for line in self.check_scalar(var)),
            *self.read_symbols(checked=True),
            *(line for tensor in self.given for line in self.if_given(tensor, self.check_layout(tensor))),
        ]
        body = [
            f"if len(given) != {len(self.inputs)}: raise arguments.wrong_count(given)",
            f"({''.join(f'a{self.index[param]}, ' for param in self.inputs)}) = given",
            *["device = device_of(given)"] * (self.on_gpu and all(map(self.is_optional, self.given))),
            "try:",
            *_indented(checks or ["pass"]),
            "except RuntimeError as error: raise arguments.unreadable(error) from None",
            *["if current_device() != device:", "    with on_device(device): return call(*given)"] * self.on_gpu,
            *(line for tensor in self.allocated for line in self.allocate(tensor)),
            *self.dispatch([*self.check_overlap(), *self.advance_versions()]),
            f"return {self.returned()}",
        ]
        return "\n".join(["def call(*given):", *_indented(body), ""])

    def description(self) -> str:
        lines = [
            *(line for tensor in self.given for line in self.if_given(tensor, self.read_layout(tensor))),
            *self.read_symbols(checked=False),
            *(f"a{self.index[tensor]} = {self.new(tensor)}" for tensor in self.allocated),
            f"return ({''.join(f'a{index}, ' for index in self.index.values())})",
        ]
        heading = f"def describe(empty, {', '.join(f'a{self.index[param]}' for param in self.inputs)}):"
        return "\n".join([heading, *_indented(lines), ""])

    def inspect(self, tensor: Buffer) -> Iterator[str]:
        """The checks that need no run-time size."""
        i = self.index[tensor]
        yield f"if not isinstance(a{i}, Tensor): return call(*arguments.with_tensor({i}, given))"
        if not self.on_gpu:
            yield f"if not a{i}.is_cpu: return elsewhere(given)"
        elif tensor is self.given[0] and not self.is_optional(tensor):
            yield from (f"if not a{i}.is_cuda: return elsewhere(given)", f"device = a{i}.get_device()")
        else:
            yield f"if not a{i}.is_cuda or a{i}.get_device() != device: return elsewhere(given)"
        is_packed = tensor.unpacked is not None or tensor.dtype == "float4_e2m1fn_x2"
        as_bytes = f" and a{i}.dtype not in (torch_int8, torch_uint8, torch_float4_e2m1fn_x2)" * is_packed
        yield f"if a{i}.dtype is not torch_{tensor.dtype}{as_bytes}: raise arguments.wrong_dtype({i}, a{i})"
        yield f"p{i} = a{i}.data_ptr()"
        yield from self.read_layout(tensor)

    def read_layout(self, tensor: Buffer) -> Iterator[str]:
        i = self.index[tensor]
        yield f"shape{i} = a{i}.shape"
        yield f"if len(shape{i}) != {len(tensor.shape)}: raise arguments.wrong_rank({i}, a{i})"
        # The `imag` of a conjugate is such a view. It is contiguous only if it has one element.
        if not _is_dense(tensor) or (tensor.dtype.is_float and all(bounds(x)[0] <= 1 for x in tensor.shape)):
            yield f"if a{i}.is_neg(): raise arguments.negated_view({i})"
        if not _is_dense(tensor):
            yield f"strides{i} = a{i}.stride()"

    def check_scalar(self, var: Var) -> Iterator[str]:
        i = self.index[var]
        if isinstance(var, AddressParameter):
            is_here = f"a{i}.is_cuda and a{i}.get_device() == device" if self.on_gpu else f"a{i}.is_cpu"
            yield f"if isinstance(a{i}, Tensor):"
            yield from _indented([f"if not ({is_here}): return elsewhere(given)", f"a{i} = a{i}.data_ptr()"])
            yield f"elif a{i} is None: a{i} = 0"
            yield f"elif is_array(a{i}): return call(*arguments.with_tensor({i}, given))"
        plain = "float" if var.dtype.is_float else "int" if var.dtype.is_integer else "bool"
        yield f"if type(a{i}) is not {plain}: a{i} = arguments.scalar({i}, a{i})"
        if var.dtype.is_integer:
            yield self.check_range(var)

    def check_range(self, var: Var) -> str:
        i, (low, high) = self.index[var], limits(var)
        misfit = f" or a{i} % {var.divisor}" * (var.divisor > 1)
        return f"if not {low} <= a{i} <= {high}{misfit}: raise arguments.out_of_range({i}, a{i})"

    def readings(self, var: Var) -> Iterator[tuple[Buffer, str, str]]:
        """The ways to learn a symbol from the inputs, best first: a tensor, the value, and when it holds."""
        extents, strides, fallbacks = [], [], []
        found = [(tensor, each) for tensor in self.given for each in readings(tensor) if each.symbol is var]
        for tensor, reading in sorted(found, key=lambda pair: (not pair[1].is_bare, self.is_optional(pair[0]))):
            i = self.index[tensor]
            value, present = _solution(reading, i), f"a{i} is not None" if self.is_optional(tensor) else ""
            if not reading.is_stride:
                extents.append((tensor, value, present))
            elif not _is_dense(tensor):
                meaningful = f"shape{i}[{reading.axis}] > 1 and 0 not in shape{i}"
                strides.append((tensor, value, f"{present} and {meaningful}" if present else meaningful))
                fallbacks.append((tensor, value, present))
        yield from (*extents, *strides * (len(strides) > 1), *fallbacks)

    def is_needed(self, var: Var) -> bool:
        required = (tensor for tensor in self.program.tensors if not self.is_optional(tensor))
        sizes = [size for tensor in required for size in (*tensor.shape, *tensor.strides)]
        sizes += [extent for kernel in self.program.kernels for extent in kernel.grid]
        in_sizes = any(var in size.variables for size in sizes)
        return in_sizes or any(var in variables_in(kernel.body) for kernel in self.program.kernels)

    def read_symbols(self, *, checked: bool) -> Iterator[str]:
        unread = []
        for var in self.program.symbols:
            i, choices = self.index[var], ""
            for tensor, value, condition in self.readings(var):
                self.origins.setdefault(var, tensor)
                choices += f"{value} if {condition} else " if condition else value
                if not condition:
                    break
            if not choices:
                unread.append(var)
            elif choices.endswith("else ") and not self.is_needed(var):
                yield f"a{i} = {choices}0"
            else:
                yield f"a{i} = {choices}" + f"arguments.absent({i})" * choices.endswith("else ")
                yield from [self.check_range(var)] * checked
        for var in unread:
            yield f"a{self.index[var]} = {self.text(self.free_stride(var, unread))}"
            yield from [self.check_range(var)] * checked

    def free_stride(self, var: Var, unread: Sequence[Var]) -> Expr:
        """The value of a symbol that no input gives. It may only be a stride of an output, which is then dense."""
        for tensor in self.allocated:
            if var in tensor.strides and not any(extent.variables & set(unread) for extent in tensor.shape):
                return dense_strides(tensor.shape)[tensor.strides.index(var)]
        raise ArgumentError(
            f"`{self.program.name}` cannot allocate its outputs, because no input gives the size `{var.name}`",
            self.program.span,
            help="pass the output as an argument instead of naming it in out_idx, or make the size a parameter",
        )

    def check_layout(self, tensor: Buffer) -> Iterator[str]:
        i, shape, strides = self.index[tensor], self.tuple_text(tensor.shape), self.tuple_text(tensor.strides)
        yield f"if shape{i} != {shape}: raise arguments.wrong_shape({i}, a{i}, {shape})"
        yield from self.check_computed_sizes(tensor)
        if _is_dense(tensor):
            yield f"if not a{i}.is_contiguous(): raise arguments.not_contiguous({i}, a{i})"
            return
        yield f"if strides{i} != {strides}: arguments.check_strides({i}, a{i}, {strides})"
        if tensor in self.written:
            yield f"arguments.check_writable({i}, shape{i}, strides{i})"

    def check_computed_sizes(self, tensor: Buffer) -> Iterator[str]:
        """A size such as `m * n` would wrap in the kernel."""
        for text in map(self.text, even_sizes(tensor)):
            yield f"if ({text}) % 2: raise arguments.odd_size({self.index[tensor]}, {text})"
        for size in dict.fromkeys((*tensor.shape, *tensor.strides)):
            if size.operands and size.dtype == INT32:
                yield f"if {self.text(size)} >= {2**31}: raise arguments.too_long({self.index[tensor]})"

    def allocate(self, tensor: Buffer) -> Iterator[str]:
        i, shape, strides = self.index[tensor], self.tuple_text(tensor.shape), self.tuple_text(tensor.strides)
        if signs := [f"{self.text(extent)} < 0" for extent in tensor.shape if not isinstance(extent, Const)]:
            yield f"if {' or '.join(signs)}: raise arguments.negative_shape({i}, {shape})"
        yield from self.check_computed_sizes(tensor)
        if not _is_dense(tensor):
            yield f"arguments.check_writable({i}, {shape}, {strides})"
        yield f"a{i} = {self.new(tensor)}"
        yield f"p{i} = a{i}.data_ptr()"

    def new(self, tensor: Buffer) -> str:
        return f"empty({self.tuple_text(tensor.shape)}, {self.tuple_text(tensor.strides)}, torch_{tensor.dtype})"

    def check_overlap(self) -> Iterator[str]:
        tensors = [tensor for tensor in self.given if tensor in self.used and self.checks_overlap]
        pairs = [(a, b) for a, b in combinations(tensors, 2) if a in self.written or b in self.written]
        for tensor in dict.fromkeys(tensor for pair in pairs for tensor in pair):
            steps = zip(tensor.shape, tensor.strides, strict=True)
            last = " + ".join(f"({self.text(extent)} - 1) * {self.text(stride)}" for extent, stride in steps) or "0"
            yield f"end{self.index[tensor]} = p{self.index[tensor]} + ({last} + 1) * {tensor.dtype.bytes}"
        for i, j in ((self.index[a], self.index[b]) for a, b in pairs):
            yield f"if p{i} < end{j} and p{j} < end{i}: irregular |= arguments.overlap({i}, {j}, a{i}, a{j})"

    def advance_versions(self) -> Iterator[str]:
        """So that autograd, and whatever else watches a tensor, sees the write. It may come through any address."""
        if written := "".join(f"a{self.index[tensor]}, " for tensor in self.given if tensor in self.written):
            yield f"increment_version(({written}))"
        for position, param in enumerate(self.inputs):
            if isinstance(param, AddressParameter) and param in self.written_addresses():
                yield f"if isinstance(given[{position}], Tensor): increment_version((given[{position}],))"

    def written_addresses(self) -> set[Var]:
        """The variables that the addresses of the program's writes are computed from."""
        found: set[Var] = set()
        for kernel in self.program.kernels:
            for stmt in reversed(list(walk(kernel.body))):
                if isinstance(stmt, Store | Atomic) and stmt.buffer.absolute:
                    found.update(stmt.indices[0].variables)
                elif isinstance(stmt, Evaluate) or (
                    isinstance(stmt, Let) and stmt.var in found and not stmt.value.buffers
                ):
                    found.update(stmt.value.variables)
        return found

    def dispatch(self, checks: Iterable[str]) -> Iterator[str]:
        yield f"irregular = {sum(1 << index for index in always_irregular(self.program))}"
        for tensor in self.used:
            i = self.index[tensor]
            tests = [f"p{i} & {ALIGNMENT - 1}", *map(self.text, irregular_if(tensor))]
            yield f"if {' or '.join(tests)}: irregular |= {1 << i}"
        for var in self.names:
            if ordinary := ordinary_range(var):
                i = self.index[var]
                yield f"if not {ordinary[0]} <= a{i} <= {ordinary[1]}: irregular |= {1 << i}"
        yield from checks
        values = ", ".join(map(self.value, self.program.arguments))
        yield f"local.variants[{'device' if self.on_gpu else -1}, irregular]({values})"

    def value(self, argument: Buffer | Var) -> str:
        i = self.index[argument]
        if isinstance(argument, Var):
            return f"a{i}"
        if self.on_gpu:
            return f"p{i}" if argument in self.used else "0"
        if self.is_optional(argument):
            return f"empty((0,), (1,), torch_{argument.dtype}) if a{i} is None else a{i}"
        return f"a{i}"

    def returned(self) -> str:
        indices = (*self.outputs, *(self.index[result] for result in self.program.results))
        listed = ", ".join(f"a{index}" for index in indices)
        return f"[{listed}]" if len(self.outputs) > 1 else listed or "None"
