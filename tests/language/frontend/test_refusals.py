"""Invalid programs are refused while they are traced, with the cause and the user's line."""

import importlib
import linecache
import re
import textwrap

import pytest

import tilewright as tw
import tilewright.language as T

PROGRAM = """\
@T.prim_func
def main(A: T.Tensor((64, 64), "float16"), V: T.Tensor((64,), "int32"), B: T.Tensor((64,), "int8"), n: T.int32):
    {before}
    with T.Kernel(2, threads=128) as block:
        s, f = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
        row = T.alloc_fragment(64, "float32")
{body}
"""


def trace(text):
    filename = f"<program {hash(text)}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), {"T": T})


def assert_refused(text, cause):
    with pytest.raises(tw.TilewrightError) as caught:
        trace(text)
    assert re.search(cause, caught.value.message), caught.value
    assert caught.value.span.text.endswith("# here"), caught.value


# The cause, then a kernel's body. `|` starts a new line, and `!` marks the line at fault.
IN_A_KERNEL = """
`x` is read after the end                 :: x = 0|if n > 0:|  x = 1|V[0] = x !
`x` is read after the end                 :: if n > 0:|  x = 1|else:|  x = 2|V[0] = x !
`i` is read after the end                 :: for i in T.serial(4):|  V[i] = 0|V[i] = 1 !
cannot carry a value                      :: x = 0|for i in range(4):|  x += V[i] !
cannot carry a value                      :: x = 0|for i in range(4):|  V[i] = x|  x = 1 !
cannot carry a value                      :: x = 0|for i in range(4):|  if V[i] > 0:|    x = 1|  else:|    V[i] = x !
`i` is used after the end                 :: xs = []|for i in T.serial(n):|  xs.append(i)|V[0] = xs[0] !
`return` cannot stand                     :: if block == 1:|  return !|V[0] = 1
never ends                                :: while True: !|  V[0] = 1
cannot leave a T.Parallel                 :: for i in T.Parallel(4):|  if V[i] > 0:|    break !
a loop that Python unrolls                :: for i in (1, 2):|  if V[i] > 0:|    break !
assertion failed: too small               :: assert s.shape[1] > 32, "too small" !
known only at run time                    :: for i in T.Parallel(2):|  V[i] = [3, 4][i] !
needs boolean operands                    :: V[0] = n and block > 0 !
both are integers                         :: V[0] = n / 2 !
`//` needs integers                       :: V[0] = A[0, 0] // 2 !
is a buffer, not a scalar                 :: f += 1 !
has 2 dimensions                          :: V[0] = A[0] !
cannot have a step                        :: T.copy(A[::2, :], f) !
must be an integer                        :: V[A[0, 0]] = 1 !
cannot be assigned to                     :: f[0, :] = 1 !
out of range for `row`                    :: for i in T.Parallel(64):|  V[i] = row[i + 64] !
has a race on `row`                       :: for i, j in T.Parallel(64, 64):|  row[i] += f[i, j] !
has a race on `row`                       :: for i in T.Parallel(64):|  row[i // 2] += V[i] !
has a race on `row`                       :: for i in T.Parallel(64):|  row[i % 8] += V[i] !
has a race on `V`                         :: for i in T.Parallel(64):|  if i < n:|    x = V[0]|    V[0] = T.max(x, i) !
cannot index `own`                        :: own = T.alloc_local(4, "int32")|for i in T.Parallel(4):|  own[i] = 0 !
T.copy cannot stand inside                :: for i in T.Parallel(64):|  T.copy(A[i, :], row) !
T.sync_threads cannot stand inside        :: for i in T.Parallel(64):|  T.sync_threads() !
cannot pair `s` and `f`                   :: T.copy(s, f) !
longer than its destination               :: T.copy(A[:, 0:40], s) !
needs a buffer, a slice or an element     :: x = A[0, 0]|T.copy(x, s) !
shapes of T.gemm do not fit               :: T.gemm(s, s, f) !
must be on the chip                       :: T.gemm(A, A, f) !
accumulates into a fragment               :: T.gemm(s, s, T.alloc_shared((64, 64), "float32"), transpose_B=True) !
cannot accumulate float16 into int32      :: T.gemm(s, s, T.alloc_fragment((64, 64), "int32"), transpose_B=True) !
must have one dtype                       :: T.gemm(T.alloc_shared((64, 32), "bfloat16"), s, f, transpose_B=True) !
reaches outside `s`                       :: T.gemm(s[:, 16:48], s, f, transpose_B=True) !
needs an output of shape .32,.            :: T.reduce_sum(s, row, dim=0) !
dim=2 is no axis                          :: T.reduce_max(f, row, dim=2) !
needs integers                            :: T.reduce_bitor(f, row) !
needs global or shared memory             :: T.atomic_add(row[0], 1) !
does not support int8                     :: T.atomic_add(B[0], 1) !
no memory order 'loose'                   :: T.atomic_add(V[0], 1, memory_order="loose") !
must be known at compile time             :: T.alloc_fragment((n, 4), "float32") !
dtype 'float17' is not supported          :: T.alloc_shared(4, "float17") !
dtype T.float6_e2m3fn is not supported    :: T.alloc_shared(4, T.float6_e2m3fn) !
of one width                              :: V[0] = T.reinterpret(A[0, 0], "int32") !
int32 cannot hold                         :: T.fill(V, float("inf")) !
has no rounding mode                      :: V[0] = T.cast(n, "float16", round="down") !
split must be from 1 to 16                :: T.Pipelined(4, split=17) !
value of T.dynamic.'m'.                   :: V[0] = T.dynamic("m") !
inside another kernel                     :: with T.Kernel(1): !|  pass
does not fit a dense `A`                  :: T.annotate_layout({A: T.Layout((64, 64), lambda i, j: [j, 2 * i])}) !
tiles of one shape                        :: T.cumsum(f, s) !
keeps the number of bits                  :: T.reshape(f, (64, 65)) !
cannot be stored: it shares its storage   :: T.view(f, dtype="int8")[0, 0] = 1 !
so it cannot be 0                         :: T.shfl_xor(n, 1, mask=0) !
on both sides of T.sync_grid              :: row[0] = T.get_lane_idx()|T.sync_grid() !|V[0] = row[0]
under run-time control flow               :: row[0] = T.get_lane_idx()|for i in T.serial(n):|  T.sync_grid() !
has no rounding mode 'up'                 :: V[0] = T.ieee_add(n, 1.0, "up") !
needs a T.ptr or a 64-bit integer         :: T.make_tensor(n, 4) !
T.Layout.inverse is not supported         :: T.Layout((4, 4), None).inverse() !
T.tcgen05_mma is not supported            :: T.tcgen05_mma(s) !
does not all have                         :: with T.ws(1): !|  pass
has no `coppy`                            :: T.coppy(A, f) !
unexpected keyword argument 'trans'       :: T.gemm(s, s, f, trans=True) !
'missing' is not defined                  :: V[0] = missing !
"""
BEFORE_A_KERNEL = """
only be used inside `with T.Kernel        :: T.alloc_shared(4, "float32") !
only be used inside `with T.Kernel        :: V[0] = 1 !
from 1 to 1024 threads                    :: T.Kernel(1, threads=1025) !
from 1 to 1024 threads                    :: T.Kernel(1, threads=0) !
at most 3 dimensions                      :: T.Kernel(1, 1, 1, 1) !
the grid must be integer arithmetic       :: with T.Kernel(V[0]): T.clear(B) !
so it must be returned                    :: out = T.empty(4) !
read outside a kernel, and then written   :: first = V[0] !
"""


def cases(table):
    rows = (line.split(" :: ") for line in table.strip().splitlines())
    return [(cause.strip(), body.replace("|", "\n").replace(" !", "  # here")) for cause, body in rows]


@pytest.mark.parametrize("cause, body", cases(IN_A_KERNEL))
def test_a_mistake_in_a_kernel(cause, body):
    assert_refused(PROGRAM.format(before="", body=textwrap.indent(body, " " * 8)), cause)


@pytest.mark.parametrize("cause, before", cases(BEFORE_A_KERNEL))
def test_a_mistake_before_a_kernel(cause, before):
    assert_refused(PROGRAM.format(before=before, body=" " * 8 + "V[1] = first" * before.startswith("first")), cause)


ACCEPTED = """
hiding a loop's variable                  :: for i in T.serial(2):|  for i in T.Parallel(64):|    row[i] = i
a new value in a parallel loop            :: x = block|for i in T.Parallel(64):|  x = x + i|  V[x] = 0
a temporary in two loops                  :: for i in range(2):|  x = V[i]|for i in range(2):|  x = B[i]|  V[i] = x
one iteration accumulates                 :: T.clear(row)|for i, j in T.Parallel(8, 8):|  if j == 0:|    row[i] += V[j]
both digits of an index                   :: T.clear(f)|for i in T.Parallel(64):|  f[i // 8, i % 8] += V[i]
one of each pair accumulates              :: T.clear(row)|for i in T.Parallel(64):|  if i % 2:|    row[i // 2] += V[i]
a guard excludes the bad index            :: for i in T.Parallel(8):|  V[i] = row[i + 64] if i > 8 else 0
a variable agrees again                   :: v = T.alloc_var("int32", T.get_lane_idx())|v = n|T.copy(A[v, 0], f)
hints                                     :: T.annotate_layout({s: T.Layout((64, 32), None)})|T.assume(n > 0)
"""


@pytest.mark.parametrize("claim, body", cases(ACCEPTED))
def test_a_valid_neighbour_of_a_mistake_is_accepted(claim, body):
    trace(PROGRAM.format(before="", body=textwrap.indent(body, " " * 8)))


def test_a_parameter_needs_a_type():
    assert_refused("@T.prim_func  # here\ndef main(A):\n  with T.Kernel(1):\n    pass\n", "`A` of `main` needs a type")


def test_a_mistake_in_a_helper_points_into_the_helper():
    helper = "def relu(x):\n    return x if x > 0 else 0  # here\n"
    assert_refused(helper + PROGRAM.format(before="", body=" " * 8 + "V[0] = relu(V[1])"), "known only at run time")


def test_the_users_own_exception_passes_through():
    with pytest.raises(ValueError, match="mine"):
        trace(PROGRAM.format(before="raise ValueError('mine')", body=""))


def test_nothing_is_left_of_a_failed_trace():
    with pytest.raises(tw.TilewrightError):
        trace(PROGRAM.format(before="", body=" " * 8 + "for i in T.Parallel(4): T.clear(f)"))
    with pytest.raises(tw.TilewrightError, match="only be used in a function decorated"):
        T.alloc_shared(4, "float32")


def test_the_helper_modules_resolve_without_an_import_of_their_own():
    assert T.fp8.determine_fp8_type("e5m2") == "float8_e5m2"
    with pytest.raises(tw.TilewrightError, match="compress is not supported"):
        importlib.import_module("tilewright.utils.sparse").compress()


def gathers_of_gathers(A):
    index = A[0]
    for _ in range(2000):
        index = A[index]
    A[1] = index


def doubles_its_text(A):
    x = A[0]
    for _ in range(18):
        x = (x // A[1]) ^ x
    A[1] = T.if_then_else(A[2] > 0, x, 0)


def stores_for_ever(A):
    while True:
        A[0] = 1


@T.macro
def nests(A, depth=100):
    for _ in T.serial(2):
        if depth:
            nests(A, depth - 1)
        A[0] += 1


def with_body(body):
    @T.prim_func
    def main(A: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=32):
            body(A)

    return main


@pytest.mark.parametrize(
    "body, message",
    [
        (gathers_of_gathers, "nested too deeply"),
        (doubles_its_text, "parts; the limit"),
        (stores_for_ever, "more than 20000 statements"),
        (nests, "nested more than 64"),
    ],
)
def test_a_program_beyond_a_limit_is_refused(body, message):
    with pytest.raises(tw.TilewrightError, match=message):
        with_body(body)


def test_deep_loops_within_the_limit_compile():
    assert tw.compile(with_body(lambda A: nests(A, 40)), target="sim").get_kernel_source().count("for (") == 41
