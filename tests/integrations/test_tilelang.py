"""The names and habits of TileLang's programs that only its own modules and tests show."""

import sys
from importlib import import_module

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run, whole


def test_submodules_have_their_names():
    def name(path):
        module, _, last = path.rpartition(".")
        return getattr(import_module(f"tilewright.{module}"), last)

    assert name("rocm.target.check_hip_availability")() is False
    assert name("layout.swizzle.make_swizzled_layout")((8, 8)).shape == (8, 8)
    assert name("language.tir.ir.cast") is T.cast and "rs" in T.tir.ir._VALID_CAST_ROUNDING_MODES
    assert name("language.dtypes._TORCH_DTYPE_TO_STR")[torch.int8] == "int8" == name("language.dtypes.int8")
    assert name("tvm.tirx.expr.Var") is T.Var and name("transform.simplify.apply_simplify")(len) is len
    assert name("tvm.testing.requires_package")("no_such_package").args == (True,)
    assert name("cuda.intrinsics.sparse_layout.get_e_factor")("float16", "int16") == 16


def test_a_submodule_is_an_attribute_before_it_is_imported(monkeypatch):
    package = import_module("tilewright.cuda.intrinsics")
    monkeypatch.delitem(vars(package), "sparse_layout", raising=False)
    monkeypatch.delitem(sys.modules, f"{package.__name__}.sparse_layout", raising=False)
    assert package.sparse_layout.get_e_replicate_factor("int8") == 1


def test_only_a_name_alone_is_a_var():
    n = T.dynamic("n")
    assert [isinstance(each, T.Var) for each in (n, T.Var("x", "float32"), n + 1, 3)] == [True, True, False, False]
    assert n.name == "n" and not hasattr(n + 1, "name")


def test_a_symbol_is_solved_from_an_extent_unless_it_stands_bare_elsewhere(target, device):
    n, m = T.dynamic("n, m")

    @T.prim_func
    def main(A: T.Tensor((3 * n + 2, m + 1), "int32"), B: T.Tensor(m, "int32")):
        with T.Kernel(1):
            A[0, 0], A[0, 1] = n, T.align_up(x=-m, y=4)

    kernel = tw.compile(main, target=target)
    kernel(a := torch.zeros(14, 8, dtype=torch.int32, device=device), b := a.new_zeros(7))
    assert a[0, :2].tolist() == [4, -4]
    assert [isinstance(size, T.Var) for param in kernel.params for size in param.shape] == [False, False, True]
    with pytest.raises(tw.TilewrightError, match=r"which is \(11, 8\) in this call"):
        kernel(a[:13], b)
    with pytest.raises(tw.TilewrightError, match="`m` is read from `B`"):
        kernel(a, b[:6])


def test_vector_atomics_take_slices_and_give_their_old_values(target):
    @T.prim_func
    def main(X: T.Tensor(32), Y: T.Tensor(32), Old: T.Tensor((1, 32))):
        with T.Kernel(1, threads=8):
            T.pdl_sync()
            first = T.get_thread_binding() * 4
            added = X[first : first + 4]
            Old[:, first : first + 4] = T.atomic_addx4(Y[first : first + 4], added, return_prev=True)
            T.pdl_trigger()

    got = run(main, target, x := whole(32), y := whole(32))
    check(got["Y"], x + y), check(got["Old"][0], y)


def test_a_vector_atomic_follows_its_slices_axis_and_a_local_scalar_reaches_every_element(target):
    @T.prim_func
    def main(X: T.Tensor((4, 4)), Y: T.Tensor((4, 4)), Z: T.Tensor(5)):
        with T.Kernel(1, threads=1):
            T.atomic_addx2(Y[1:3, 0], X[2:4, 1:2])
            own = T.alloc_local(1, "float32")
            own[0] = X[0, 1]
            T.atomic_add(Z, own[0])

    got = run(main, target, torch.arange(16.0).view(4, 4))
    assert got["Y"][:, 0].tolist() == [0, 9, 13, 0] and got["Y"].sum() == 22 and got["Z"].tolist() == [1] * 5


def test_a_vector_atomic_refuses_a_short_slice():
    with pytest.raises(tw.TilewrightError, match="needs 4 elements along one axis"):

        @T.prim_func
        def main(X: T.Tensor(8), address: T.handle):
            with T.Kernel(1):
                T.atomic_addx4(X[:2], T.make_tensor(address, 4))


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda X: T.reshape(X, (5,)), AssertionError),
        (lambda X: X[::2], RuntimeError),
        (lambda X: T.atomic_add(X, X, return_prev=True), NotImplementedError),
        (lambda X: T.cast(X[0], "float16", "up"), ValueError),
    ],
)
def test_some_mistakes_are_pythons_errors_too(mistake, kind):
    with pytest.raises(kind) as caught:

        @T.prim_func
        def main(X: T.Tensor(4)):
            with T.Kernel(1):
                mistake(X)

    assert isinstance(caught.value, tw.TilewrightError)


def test_pythons_errors_do_not_wait_in_a_program_with_no_kernel():
    with pytest.raises(AssertionError, match="number of bits"):

        @T.prim_func
        def main(X: T.Tensor(4)):
            T.reshape(X, (5,))


def test_a_program_with_no_kernel_can_be_defined_but_not_compiled():
    @T.prim_func
    def scalar(x: T.float8_e4m3fnuz):
        pass

    @T.prim_func
    def nothing(x: T.int32):
        pass

    for program, reason in ((scalar, "not supported"), (nothing, "launches no kernel")):
        with pytest.raises(tw.TilewrightError, match=reason):
            tw.compile(program, target="cpu")


def copy(width=8):
    @T.prim_func
    def main(X: T.Tensor(8), Y: T.Tensor(8)):
        with T.Kernel(8 // width) as block:
            T.copy(X[block * width : (block + 1) * width], Y[block * width : (block + 1) * width])

    return main


def test_the_autotuner_and_the_profiler_take_their_options(target):
    from tilewright.autotuner import AutoTuner
    from tilewright.utils.tensor import get_tensor_supply

    configs, options = [{"width": 4}, {"width": 8}], {"out_idx": [1], "target": target}
    tuner = AutoTuner.from_kernel(copy, configs).set_compile_args(**options)
    with pytest.raises(ValueError, match="early_stop_factor"):
        tuner.run(early_stop=True, early_stop_factor=0.5)
    kernel = tuner.run(1, 1, use_pipeline=True, early_stop=True).kernel
    x = get_tensor_supply()(kernel.params[0]).to(kernel.device_kind)
    assert torch.equal(kernel.get_profiler().func(x), x)
    tuned = tw.autotune(configs, warmup=1, rep=1)(tw.jit(copy, **options))
    assert tuned(**{"__return_kernel": True}).config in configs


def test_ptxas_options_are_split_at_commas():
    flags = ["--ptxas-options=-v,--register-usage-level=10", "-DNDEBUG"]
    assert tw.compile(copy(), target="cuda -arch=sm_90a", compile_flags=flags).report().kernels[0].registers


def test_the_sparse_groups_are_found_by_any_spelling_of_a_dtype():
    groups = import_module("tilewright.cuda.intrinsics.sparse_layout").GROUP_CONFIG
    assert [groups[each] for each in ("float8_e4m3", T.float8_e4m3, "half", torch.bfloat16)] == [(2, 4)] * 4
    assert groups["float"] == groups.get(torch.float32) == (1, 2)
    assert "float8_e4m3" in groups and "int32" not in groups and "no dtype" not in groups
