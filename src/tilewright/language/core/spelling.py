"""What a name that the language lacks was probably meant to be."""

import difflib
from collections.abc import Collection, Iterable

# Our name, and those of PyTorch, NumPy, Python and Triton for the same thing.
_OTHER_NAMES = {
    "T.if_then_else": "where select masked_fill ifelse",
    "T.max": "maximum fmax",
    "T.min": "minimum fmin",
    "T.max(x, 0)": "relu",
    "T.clamp": "clip",
    "T.abs": "fabs absolute",
    "T.pow": "power square",
    "(x > 0) - (x < 0)": "sign sgn",
    "1 / x": "reciprocal rcp",
    "x * T.sigmoid(x)": "silu swish",
    "T.And": "logical_and",
    "T.Or": "logical_or",
    "T.Not": "logical_not",
    "T.rng_rand_float": "rand randn random uniform",
    "T.gemm": "dot matmul mm bmm addmm einsum",
    "T.reduce_sum": "sum mean",
    "T.reduce_prod": "prod",
    "T.reduce_max": "amax",
    "T.reduce_min": "amin",
    "T.clear": "zero zeros zeros_like",
    "T.fill": "full full_like ones ones_like",
    "T.copy": "load store clone",
    "T.cast": "to type float half bfloat16 int long",
    "T.transpose": "t trans permute",
    "T.infinity(dtype)": "inf",
    "T.sync_threads": "barrier sync syncthreads synchronize",
    "T.cluster_sync": "cluster_barrier",
    "T.block_rank_in_cluster": "cluster_rank",
    "T.Parallel": "arange",
    "T.serial": "range",
    "T.get_block_binding": "program_id",
    "T.get_thread_binding": "thread_id threadidx",
    "T.alloc_shared": "shared",
    "T.alloc_fragment": "alloc alloc_register",
    "T.float16": "fp16 f16",
    "T.bfloat16": "bf16",
    "T.float32": "fp32 f32",
}
_OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that is spelt most like this one, whatever their case."""
    lowered = {each.lower(): each for each in sorted(known) if not each.startswith("_")}
    return next((lowered[each] for each in difflib.get_close_matches(name.lower(), lowered, 1, 0.7)), None)


def counterpart(name: str, names_in_t: Collection[str]) -> str | None:
    """What to write for a function or a method of another library. It is never a guess: `erfinv` is not `erf`."""
    plain = name.strip("_").lower()
    return _OUR_NAME.get(plain) or (f"T.{plain}" if plain in names_in_t else None)


def intended(name: str, names_in_t: Collection[str]) -> str | None:
    """What `T.name` may have been meant to be."""
    return counterpart(name, names_in_t) or ((found := nearest(name, names_in_t)) and f"T.{found}")
