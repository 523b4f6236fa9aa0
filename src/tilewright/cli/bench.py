"""A table of times, with PyTorch's beside each engine's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from tilewright.cli.roofline import cost_of, time_of
from tilewright.cli.subjects import Subject
from tilewright.errors import ArgumentError, TilewrightError
from tilewright.torch_private import pytree

BUDGET = 100  # Milliseconds of timing for each row.
LARGEST_ERROR = 0.1  # Rounding stays well under this, even in bfloat16.
_COLUMNS = "ms", "PyTorch", "Speed-up", "Difference", "TFLOP/s", "GB/s", "Of roofline"


def _results(call: Callable[[], Any], seed: int) -> list[Tensor]:
    torch.manual_seed(seed)
    return [each.detach().clone() for each in pytree.tree_leaves(call()) if isinstance(each, Tensor)]


def difference(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The norm of the floats' error against that of all of them, or the share of other elements that differ."""
    if [each.shape for each in got] != [each.shape for each in wanted]:
        return 1.0
    error = norm = unequal = count = 0.0
    for ours, theirs in zip(got, wanted, strict=True):
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        if theirs.is_floating_point() or theirs.is_complex():
            ours, theirs = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (ours, theirs))
            error += float((ours - theirs).abs().masked_fill(is_same, 0).square().sum().nan_to_num(torch.inf))
            norm += float(theirs.abs().nan_to_num(0, 0).square().sum())
        else:
            unequal, count = unequal + int((~is_same).sum()), count + is_same.numel()
    return float(max((error / (norm or 1)) ** 0.5, unequal / (count or 1)))


def _checked(subject: Subject) -> float | None:
    """None if PyTorch's own results change from call to call, as with dropout or with state."""
    assert subject.call and subject.in_pytorch
    wanted = _results(subject.in_pytorch, 0)
    if difference(_results(subject.in_pytorch, int(not subject.chooses_tokens)), wanted) > LARGEST_ERROR / 100:
        return None
    return difference(_results(subject.call, 0), wanted)


def times_of(subject: Subject) -> tuple[float, float | None]:
    """Ours, and PyTorch's if it can do the same in the memory that there is."""
    assert subject.call is not None
    ours = time_of(subject.call, subject.target, BUDGET)
    try:
        return ours, time_of(subject.in_pytorch, subject.target, BUDGET) if subject.in_pytorch else None
    except torch.OutOfMemoryError:
        return ours, None


def _figures(subject: Subject, wrong: list[str]) -> dict[str, str]:
    if subject.kernel is not None:
        cost = cost_of(subject.kernel, subject.arguments, budget=BUDGET)
        assert cost.time is not None
        rates = {"TFLOP/s": f"{cost.flops / cost.time / 1e9:.3g}"} if cost.flops else {}
        shares = {"Of roofline": f"{cost.share:.0%} ({cost.bound})"} if cost.share else {}
        return {"ms": f"{cost.time:.4f}", "GB/s": f"{cost.bytes / cost.time / 1e6:.4g}", **rates, **shares}
    ours, theirs = times_of(subject)
    if theirs is None:
        return {"ms": f"{ours:.4f}"} | ({"PyTorch": "out of memory"} if subject.in_pytorch else {})
    error = _checked(subject)
    if error is not None and error > LARGEST_ERROR and not subject.chooses_tokens:
        wrong.append(subject.name)
    verdict = "varies" if error is None else f"{error:.0%} of tokens" if subject.chooses_tokens else f"{error:.1e}"
    return {"ms": f"{ours:.4f}", "PyTorch": f"{theirs:.4f}", "Speed-up": f"{theirs / ours:.2f}x", "Difference": verdict}


def print_times(subjects: Sequence[Subject]) -> None:
    """Raises afterwards if any results are far from PyTorch's."""
    wrong: list[str] = []
    rows = [(each, _figures(each, wrong)) for each in subjects if each.call and each.target != "sim"]
    if not rows:
        raise ArgumentError('there is nothing to time, since no kernel or engine was called on "cuda" or "cpu"')
    names = [name for name in _COLUMNS if any(name in figures for _, figures in rows)]
    columns = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table(Column("Name", overflow="fold"), Column("Inputs", overflow="fold"), *columns, box=None)
    for subject, figures in rows:
        table.add_row(subject.name, subject.inputs, *(figures.get(name, "") for name in names))
    Console(markup=False).print(table)
    if wrong:
        raise TilewrightError(f"the results of {', '.join(wrong)} are far from PyTorch's")
