"""The text of "wgmma.cuh": one wrapper for each form of the instruction that a module uses."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.backends.c_text import C_TYPES
from tilewright.ir.dtypes import INT8, DType

_PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
}  # fmt: skip


@dataclass(frozen=True)
class WgmmaForm:
    """One form of `wgmma.mma_async` (PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate")."""

    n: int
    a: DType
    b: DType
    a_in_registers: bool = False
    a_mn_major: bool = False
    b_mn_major: bool = False
    sparse: bool = False

    @property
    def shape(self) -> str:
        return f"m64n{self.n}k{(64 if self.sparse else 32) // self.a.bytes}"

    @property
    def function(self) -> str:
        """The wrapper's name inside namespace `tw`."""
        majors = (self.b_mn_major,) if self.a_in_registers else (self.a_mn_major, self.b_mn_major)
        arguments = (self.n, C_TYPES[self.a], C_TYPES[self.b], *(str(major).lower() for major in majors))
        return (
            f"wgmma{'_sparse' * self.sparse}{'_from_registers' * self.a_in_registers}<{', '.join(map(str, arguments))}>"
        )


def _definition(form: WgmmaForm) -> str:
    count = form.n // 2
    c_type, ptx_type, constraint = ("int", "s32", "+r") if form.a == INT8 else ("float", "f32", "+f")
    if form.a_in_registers:
        a_type, a_slots = f"const {C_TYPES[form.a]}*", f"{{{', '.join(f'%{count + 2 + i}' for i in range(4))}}}"
        a_operands = ", ".join(f'"r"(((const u32*)a)[{i}])' for i in range(4))
    else:
        a_type, a_slots, a_operands = "u64", f"%{count + 2}", '"l"(a)'
    sparse = metadata = metadata_slots = ""
    if form.sparse:
        sparse, metadata = ".sp", "const u32* metadata, "
        metadata_slots = f"%{count + (6 if form.a_in_registers else 3)}, 0, "
        a_operands += ', "r"(*metadata)'
    scales = [] if form.a == INT8 else [1, 1]
    majors = [form.a_mn_major] * (not form.a_in_registers) + [form.b_mn_major] if form.a.bits == 16 else []
    immediates = "".join(f", {int(value)}" for value in (*scales, *majors))
    slots = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{constraint}"(d[{i}])' for i in range(count))
    return f"""
template <> TW_INLINE void {form.function}({c_type}* d, {a_type} a, u64 b, {metadata}bool accumulate) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count}, 0;"
    "wgmma.mma_async{sparse}.sync.aligned.{form.shape}.{ptx_type}.{_PTX_TYPES[form.a]}.{_PTX_TYPES[form.b]} "
    "{{{slots}}}, {a_slots}, %{count + 1}, {metadata_slots}p{immediates};}}"
    : {outputs}
    : "r"(int(accumulate)), "l"(b), {a_operands});
}}
"""


def wgmma_header(forms: Iterable[WgmmaForm]) -> str:
    return "".join(map(_definition, dict.fromkeys(forms)))
