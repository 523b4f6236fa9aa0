"""Mistakes planted in a paged-attention kernel. Each is reported with its line, and the kernel itself is not."""

from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.generated.compare import load
from tilewright.mistakes import Checker

from . import paged_attention

SOURCE = Path(paged_attention.__file__).read_text(encoding="utf-8")
NEXT = "\n" + " " * 12  # A new statement in the loop over pages.
BEFORE_LOOP = "\n" + " " * 8
EACH_SCORE = f"for i, j in T.Parallel(GROUP, PAGE):{NEXT}    "
ROW_SUMS = "T.reduce_sum(scores, page_sum, dim=1)"
TO_PROBS = "T.copy(scores, probs)"
FIRST_MAX = 'T.fill(row_max, -T.infinity("float32"))'
EXP = "T.exp(scores[i, j] - row_max[i])"

# The right text, the wrong text, a part of the line that is blamed, and a part of the report.
SURE = {
    "no clear of the accumulator": ("T.clear(acc)", "pass", "acc[i, d] *=", "reads `acc[0, 0]`, which nothing"),
    "no clear of the row sums": ("T.clear(row_sum)", "pass", "row_sum[i] =", "reads `row_sum[0]`, which nothing"),
    "no first maximum": (FIRST_MAX, "pass", "T.reduce_max", "`row_max`, which has not been given"),
    "the wrong buffer filled": (
        "T.copy(row_max, old_max)",
        "T.copy(old_max, row_max)",
        "T.copy(old_max",
        "reads `old_max[0]`, which nothing has written",
    ),
    "no old maximum": ("T.copy(row_max, old_max)", "pass", "scale[i] =", "reads `old_max[0]`, which nothing"),
    "no clear_accum": (", clear_accum=True", "", "T.gemm(q, k", "`scores`, which has not been given"),
    "clear_accum after the first step": (
        "clear_accum=True",
        "clear_accum=step > 0",
        "T.gemm(q, k",
        "`scores`, which has not been given",
    ),
    "a reduction into fresh storage": ("page_sum, dim=1", "page_sum, dim=1, clear=False", "T.reduce_sum", "`page_sum`"),
    "no cast of the probabilities": (TO_PROBS, "pass", "T.gemm(probs", "reads `probs[0, 0]`, which nothing"),
    "half an accumulator cleared": ("T.clear(acc)", "T.clear(acc[:, :PAGE])", "acc[i, d] *=", "reads `acc[0, 16]`"),
    "a short loop": (f"(GROUP):{NEXT}    scale", f"(GROUP - 1):{NEXT}    scale", "row_sum[i] =", "reads `scale[15]`"),
    "a triangle written": (
        TO_PROBS,
        f"{EACH_SCORE}if j <= i:{NEXT}        probs[i, j] = scores[i, j]",
        "T.gemm(probs",
        "reads `probs[0, 1]`",
    ),
    "a long loop": (
        f"PAGE):{NEXT}    scores[i, j] = T.exp",
        f"DIM):{NEXT}    scores[i, j] = T.exp",
        EXP,
        "writes `scores[0, 16]`, outside `scores` of shape (16, 16)",
    ),
    "an offset": (
        "old_max[i] - row_max[i]",
        "old_max[i + 1] - row_max[i]",
        "scale[i] =",
        "reads `old_max[16]`, outside",
    ),
    "an offset under a name": (
        "scale[i] = T.exp(old_max[i]",
        f"old = old_max[i + 1]{NEXT}    scale[i] = T.exp(old",
        "old =",
        "reads `old_max[16]`, outside",
    ),
    "a row's result stored by each column": (
        ROW_SUMS,
        f"{EACH_SCORE}page_sum[i] = scores[i, j]",
        "page_sum[i] =",
        "(i=0, j=0) and (i=0, j=1) store different values to `page_sum[0]`",
    ),
    "one element stored by all": (
        "scale[i] = T.exp",
        f"scale[i] = 1{NEXT}    scale[0] = T.exp",
        "scale[0] =",
        "different values to `scale[0]`",
    ),
    "a transpose in place": (
        EXP,
        "T.exp(scores[j, i] - row_max[i])",
        "scores[j, i]",
        "(i=0, j=1) reads `scores[1, 0]`, which iteration (i=1, j=0) writes",
    ),
    "a shift in place": ("row_sum[i] * scale[i]", "row_sum[T.max(i - 1, 0)] * scale[i]", "T.max(i - 1", "race"),
}
REFUSED = {
    "a sum by +=": (
        ROW_SUMS,
        f"T.clear(page_sum){NEXT}{EACH_SCORE}page_sum[i] += scores[i, j]",
        "page_sum[i] +=",
        "several `j` update the same element",
    ),
    "T.where": ("T.if_then_else", "T.where", "T.where", "did you mean `T.if_then_else`?"),
    "T.maximum": (EXP, "T.maximum(scores[i, j], 0)", "T.maximum", "did you mean `T.max`?"),
    "a misspelt function": ("T.reduce_max", "T.reducemax", "T.reducemax", "did you mean `T.reduce_max`?"),
    "a misspelt loop": ("T.Pipelined", "T.pipeline", "T.pipeline", "did you mean `T.Pipelined`?"),
    "a misspelt keyword": ("transpose_B", "trans_b", "trans_b", "did you mean `transpose_B=`?"),
    "a misspelt keyword of a loop": ("num_stages", "stages", "stages=", "did you mean `num_stages=`?"),
    "NumPy's keyword": ("page_sum, dim=1", "page_sum, axis=1", "axis=", "did you mean `dim=`?"),
    "a misspelt variable": ("/ row_sum[h]", "/ rowsum[h]", "rowsum", "did you mean `row_sum`?"),
    "a misspelt dtype": ('(GROUP, PAGE), "float16"', '(GROUP, PAGE), "fp16"', "fp16", "float16"),
    "a bare function": (EXP, EXP[2:], "= exp(", "did you mean `T.exp`?"),
    "torch.exp": (EXP, f"torch{EXP[1:]}", "torch.exp", "help: use T.exp"),
    "torch.where": ("T.if_then_else", "torch.where", "torch.where", "help: use T.if_then_else"),
    "torch.sum": (ROW_SUMS, "page_sum = torch.sum(scores, dim=1)", "torch.sum", "help: use T.reduce_sum"),
    "math.exp": (EXP, f"math{EXP[1:]}", "math.exp", "help: use T.exp"),
    "a tensor's method": (EXP, "(scores[i, j] - row_max[i]).exp()", ".exp()", "did you mean `T.exp`?"),
    "Python's matmul": ("T.gemm(probs, v, acc)", "acc += probs @ v", "probs @ v", "help: T.gemm("),
    "a function that T lacks": (EXP, "torch.erfinv(scores[i, j])", "torch.erfinv", "help: use the functions of T"),
    "T.max along an axis": (ROW_SUMS, "T.max(scores, dim=1)", "T.max(scores", "T.reduce_max along an axis"),
    "a tile's method": (ROW_SUMS, "page_sum = scores.sum(1)", "scores.sum", "did you mean `T.reduce_sum`?"),
}
BY_DATA = {
    "no load of the queries": ("T.copy(Q[seq, :, :], q)", "pass", "T.gemm(q, k", "reads `q[0, 0]`, which nothing"),
    "a rotation in place": (
        "acc[i, d] *= scale[i]",
        "acc[i, d] = acc[i, (d + 1) % DIM] * scale[i]",
        "(d + 1)",
        "race in T.Parallel",
    ),
    "an offset in a masked arm": (
        "length, scores[i, j]",
        "length, scores[i, j + 1]",
        "T.if_then_else",
        "reads `scores[0, 1]`, which iteration (i=0, j=1) writes",
    ),
    "a first value for long sequences only": (
        "T.clear(row_sum)",
        f"if length > 32:{BEFORE_LOOP}    T.clear(row_sum)",
        "row_sum[i] =",
        "reads `row_sum[0]`, which nothing",
    ),
    "a clear as long as the sequence": (
        "T.clear(acc)",
        f"for i, d in T.Parallel(GROUP, T.min(length, DIM)):{NEXT}acc[i, d] = 0",
        "acc[i, d] *=",
        "reads `acc[0, 20]`",
    ),
    "a position in the sequence for one in the page": (
        EXP,
        "T.exp(scores[i, j] - row_max[step * PAGE + i])",
        "step * PAGE + i",
        "reads `row_max[16]`, outside",
    ),
    "a loop as long as the sequence": (
        f"PAGE):{NEXT}    scores[i, j] = T.exp",
        f"length):{NEXT}    scores[i, j] = T.exp",
        EXP,
        "writes `scores[0, 16]`, outside",
    ),
    "a page number for a row": (
        "acc[i, d] *= scale[i]",
        "acc[i, d] *= scale[i + page]",
        "i + page",
        "reads `scale[16]`, outside",
    ),
    "a shift by the step": (
        "acc[i, d] *= scale[i]",
        "acc[i, d] = acc[i, (d + step) % DIM] * scale[i]",
        "d + step",
        "race in T.Parallel",
    ),
    "an output without its head": (
        "Out[seq, h, d] =",
        "Out[seq, 0, d] =",
        "Out[seq, 0, d]",
        "different values to `Out[1, 0, 0]`",
    ),
}


def planted(name, right, wrong):
    assert SOURCE.count(right) == 1
    return load(SOURCE.replace(right, wrong), name)["main"]


def assert_reported(error, line, words):
    assert words in str(error), str(error)
    assert line in error.span.text, str(error)


@pytest.mark.filterwarnings("error")
def test_the_kernel_is_right(target, device):
    inputs = paged_attention.inputs()
    got = tw.compile(paged_attention.main, -1, target=target)(*(each.to(device) for each in inputs))
    torch.testing.assert_close(got.cpu(), paged_attention.reference(*inputs), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_name_or_a_racing_update_is_refused_while_tracing(name):
    right, wrong, line, words = REFUSED[name]
    with pytest.raises(tw.errors.ProgramError) as caught:
        planted(name, right, wrong)
    assert_reported(caught.value, line, words)


@pytest.mark.parametrize("name", SURE)
def test_a_sure_mistake_is_found_without_a_call(name):
    right, wrong, line, words = SURE[name]
    assert_reported(Checker(planted(name, right, wrong).program).sure_mistake, line, words)


@pytest.mark.slow
@pytest.mark.parametrize("name", SURE)
def test_a_sure_mistake_still_compiles(name):
    for target in ("cpu", "cuda -arch=sm_90a"):
        with pytest.warns(UserWarning) as warned:
            tw.compile(planted(name, *SURE[name][:2]), target=target)
        assert SURE[name][3] in str(warned[0].message)


@pytest.mark.parametrize("name", BY_DATA)
def test_a_mistake_that_depends_on_the_data_is_a_fault_on_sim(name):
    right, wrong, line, words = BY_DATA[name]
    kernel = tw.compile(planted(name, right, wrong), -1, target="sim -arch=sm_80")
    with pytest.raises(tw.errors.KernelFault) as caught:
        kernel(*paged_attention.inputs())
    assert_reported(caught.value, line, words)


def test_a_gemm_into_a_tile_that_was_never_cleared_fails_its_call(target, device):
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total)
            T.copy(total, out)

    with pytest.warns(UserWarning, match="first value"):
        kernel = tw.compile(main, -1, target=target)
    with pytest.raises(tw.errors.KernelFault, match="first value"):
        kernel(torch.ones(64, 64, dtype=torch.float16, device=device))
