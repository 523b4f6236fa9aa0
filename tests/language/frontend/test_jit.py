"""`tw.jit` in both styles, and programs as people really save them."""

import importlib.util
import linecache
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, whole


def filler():
    @tw.jit(out_idx=-1, target="cpu")
    def fill(setting, size=4):
        @T.prim_func
        def main(Out: T.Tensor((size,), "float32")):
            with T.Kernel(1):
                T.fill(Out, 1)

        return main

    return fill


@dataclass
class Config:
    tile: object


def test_a_factory_is_keyed_by_type_and_content():
    def settings():
        numbers = [1, True, 1.0, -1.0, -2.0, -1, -2, 0.0, -0.0, float("nan"), "1", None, T.dynamic("n"), T.dynamic("m")]
        containers = [[1], (1,), [1.0], {1}, {"a": 1}, {"a": True}, Config(1), Config(1.0), SimpleNamespace(a=[1])]
        return numbers + containers

    fill = filler()
    kernels = [fill(setting) for setting in settings()]
    assert len(set(map(id, kernels))) == len(kernels)
    assert all(fill(size=4, setting=setting) is kernel for setting, kernel in zip(settings(), kernels, strict=True))


def test_a_changed_object_is_a_new_key():
    class Settings:
        tile = 1

    fill, settings = filler(), Settings()
    first = fill(settings)
    settings.tile = 2
    assert fill(settings) is not first


def test_a_function_that_returns_a_program_is_a_factory():
    @tw.jit(target="cpu", out_idx=[0])
    def outer(size):
        return filler().func(None, max(size, 2))

    check(outer(3)(), [1, 1, 1])
    assert outer(3) is outer.compile(size=3)


def test_par_compile_keeps_the_order_and_fills_the_cache():
    fill = filler()
    kernels = fill.par_compile([(0, 2), {"setting": 0, "size": -1}, {"setting": 0, "size": 3}], ignore_error=True)
    assert kernels == [fill(0, 2), None, fill(0, 3)]
    with pytest.raises(tw.TilewrightError, match="negative"):
        fill.par_compile([(0, -1)])


def scaler(target):
    @tw.jit(target=target)
    def scaled(X, gain: T.float32 = 2.0, tile: int = 16, *, dtype=T.float16):
        width, pitch = T.const("width, pitch")
        rows = T.dynamic("rows")
        X: T.StridedTensor[[rows, width], [pitch, 1], dtype]
        tile = min(tile, 1 << (width - 1).bit_length())  # Needs a Python int.
        Y = T.empty((rows, width), dtype)
        with T.Kernel(rows, T.ceildiv(width, tile)) as (r, c):
            for k in T.Parallel(tile):
                Y[r, c * tile + k] = X[r, c * tile + k] * gain
        return Y

    return scaled


def test_an_eager_function_compiles_for_constants_and_not_for_symbols(target, device):
    scaled, x = scaler(target), whole(5, 40, dtype=torch.float16).to(device)
    check(scaled(x, 0.5), x / 2)
    check(scaled(X=x[:2]), x[:2] * 2)
    check(scaled(x[:, :7], gain=3), x[:, :7] * 3)
    kernel = scaled.compile(x)
    assert kernel is scaled.compile(x[:2], 7.0) is scaled.compile(width=40, pitch=40)
    assert kernel is scaled.compile(T.Tensor((9, 40), "float16")) is not scaled.compile(x[:, :7])
    check(kernel(x, -1.0), -x)
    assert "float32[rows, 8]" in scaled.get_tir(width=8, pitch=8, dtype="float32").script()
    assert scaled.get_kernel_source(x) == kernel.get_kernel_source()


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda f: f(), "missing 1 required"),
        (lambda f: f(torch.ones(2, 4).half(), tiles=3), "unexpected keyword argument 'tiles'"),
        (lambda f: f([1.0]), "which is a list"),
        (lambda f: f(torch.ones(4).half()), "rank is too low"),
        (lambda f: f(torch.ones(2, 4)), "float16"),
        (lambda f: f(torch.ones(2, 4).half(), tile=torch.ones(1)), "tensor cannot be a compile-time"),
        (lambda f: f.compile(width=4), "reads `pitch`"),
        (lambda f: f.compile(width=4, pitch=4, depth=1), "no parameter or T.const called `depth`"),
        (lambda f: f.with_options(out_idx=[0])(torch.ones(2, 4).half()), "takes no out_idx"),
        (lambda f: f.with_options(out_index=[0]), "no option `out_index`"),
    ],
)
def test_a_bad_eager_call_is_refused(call, cause):
    with pytest.raises(tw.TilewrightError, match=cause):
        call(scaler("cpu"))


def test_a_constant_must_stand_bare_in_a_shape():
    @tw.jit(target="cpu")
    def pairs(X):
        half = T.const("half")
        X: T.Tensor[[2 * half], T.float32]

    with pytest.raises(tw.TilewrightError, match=r"T\.const..half"):
        pairs(torch.ones(4))


def test_a_bare_tensor_annotation_takes_its_type_from_the_argument():
    @tw.jit(target="cpu")
    def duplicate(X: T.Tensor):
        Y = T.empty(X.shape, X.dtype)
        with T.Kernel(1):
            T.copy(X, Y)
        return Y

    for x in (whole(3), whole(2, 5, dtype=torch.int8), whole(5, 2, dtype=torch.int8).T):
        assert torch.equal(duplicate(x), x)


def test_a_scalar_may_give_a_symbol_its_value():
    n = T.dynamic("n")

    @T.prim_func
    def main(n: T.int32, Out: T.Tensor((2 * n,), "int32")):
        with T.Kernel(1):
            T.fill(Out, n)

    check(tw.compile(main, out_idx=-1, target="cpu")(2), [2, 2, 2, 2])


def test_a_body_can_ask_for_options():
    @T.prim_func
    def main(X: T.Tensor((4,))):
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        T.annotate_compile_flags("-O3")
        with T.Kernel(1):
            T.clear(X)

    assert (main.pass_configs, main.compile_flags) == ({"tl.enable_fast_math": True}, ["-O3"])


SCRIPT = '''\
import tilewright as tw
import tilewright.language as T


def factory(größe, kind):
    @T.prim_func
    def shift(Entrée: T.Tensor((größe,), kind), pas: T.int32, Sortie: "T.Tensor((größe,), kind)"):
        """Décale chaque valeur.
A line at the margin.
        """
# A comment at the margin.
        with T.Kernel(1):
            for é in T.Parallel(Entrée.shape[0]):
                Sortie[é] = Entrée[é] + \\
pas

    return tw.compile(shift, out_idx=-1, target="cpu")


def eager(kind):
    @tw.jit(target="cpu")
    def double(X, by: T.int32 = 2):
        n = T.const("n")
        X: T.Tensor[[n], kind]
        with T.Kernel(1):
            for i in T.Parallel(n):
                X[i] *= by

    return double
'''
FORMS = {
    "clean": lambda text: text.encode(),
    "crlf and bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
    "future annotations": lambda text: ("from __future__ import annotations\n" + text).encode(),
}


def imported(path):
    spec = importlib.util.spec_from_file_location("script", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def check_script(names, factor=2):
    x = torch.arange(5.0)
    check(names["factory"](5, "float32")(x, 3), x + 3)
    names["eager"]("float32")(x)
    check(x, torch.arange(5) * factor)


@pytest.mark.parametrize("form", FORMS)
def test_a_script_works_however_it_was_saved(tmp_path, form):
    path = tmp_path / "noyau é.py"
    path.write_bytes(FORMS[form](SCRIPT))
    check_script(imported(path))


def test_an_edited_script_is_read_again(tmp_path):
    path = tmp_path / "script.py"
    for text, factor in ((SCRIPT, 2), (SCRIPT.replace("*= by", "*= by + 1"), 3)):
        path.write_text(text, encoding="utf-8")
        check_script(imported(path), factor)


def test_a_notebook_cell_works_and_a_bare_string_is_refused():
    name, names = "<ipython-input-7-0123456789ab>", {}
    linecache.cache[name] = len(SCRIPT), None, SCRIPT.splitlines(keepends=True), name
    exec(compile(SCRIPT, name, "exec"), names)
    check_script(names)
    exec(SCRIPT, names)
    with pytest.raises(tw.TilewrightError, match="source of `shift` cannot be read"):
        check_script(names)


def test_the_example_of_the_language_reference_runs(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "language.md").read_text(encoding="utf-8")
    path = tmp_path / "example.py"
    path.write_text(page.split("```python\n")[1].split("```")[0], encoding="utf-8")
    check(imported(path)["c"], torch.full((100, 72), 48))
