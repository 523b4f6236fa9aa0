"""Whether two results agree."""

from collections.abc import Sequence
from typing import Any

import torch


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Raises an AssertionError if more than `max_mismatched_ratio` of the elements fail `torch.isclose`."""
    traits = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}
    for trait in (trait for trait, checked in traits.items() if checked):
        ours, theirs = getattr(tensor_a, trait), getattr(tensor_b, trait)
        if ours != theirs:
            raise AssertionError(f"{base_name} has {trait} {ours}, but {ref_name} has {theirs}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, but {ref_name} has {tensor_b.stride()}")
    narrow = all(tensor.is_floating_point() and tensor.element_size() <= 4 for tensor in (tensor_a, tensor_b))
    a, b = (x.detach().to(tensor_a.device, torch.float32 if narrow else torch.float64) for x in (tensor_a, tensor_b))
    wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(wrong.sum()), int(max_mismatched_ratio * wrong.numel())
    summary = f"{count} of {wrong.numel()} elements differ at rtol={rtol} and atol={atol}, and {allowed} may"
    if verbose:
        print(summary)
    if count > allowed:
        errors = torch.where(wrong, (a - b).abs().nan_to_num(torch.inf), -1)
        worst = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
        raise AssertionError(f"{summary}; at {worst}, {base_name} is {a[worst]:g} and {ref_name} is {b[worst]:g}")


def as_list(result: Any) -> list[Any]:
    """What a kernel or a reference returned, as a list."""
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


def _far_off(ours: torch.Tensor, theirs: torch.Tensor, rtol: float, atol: float) -> torch.Tensor:
    """Where rounding cannot be the cause. Where terms cancel, its errors go with the size of a typical element."""
    last_place = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    a, b = (x.detach().to(ours.device, torch.float64) for x in (ours, theirs))
    typical = b.nan_to_num(0, 0, 0).square().mean().sqrt()
    allowed = 4 * (atol + (rtol + last_place) * torch.maximum(b.abs(), typical))
    is_quantised = not ours.is_floating_point() and ours.dtype != torch.bool and ours.itemsize == 1
    return ((a - b).abs() > allowed + is_quantised) | (a.isinf() != b.isinf())


def assert_outputs_close(
    got: Sequence[torch.Tensor],
    wanted: Sequence[torch.Tensor | None],
    rtol: float,
    atol: float,
    max_mismatched_ratio: float | None,
) -> None:
    """Compares values, whatever their types and devices. A reference may give None to leave an output open.

    No ratio excuses a stray NaN, which is what an element that was not written holds. With no ratio, one element in a
    hundred may miss the tolerances, but only narrowly.
    """
    ratio = 0.01 if max_mismatched_ratio is None else max_mismatched_ratio
    if len(got) != len(wanted):
        raise AssertionError(f"the kernel has {len(got)} output(s), but the reference has {len(wanted)}")
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if theirs is not None:
            names: dict[str, Any] = {"base_name": f"output {index}", "ref_name": "the reference"}
            torch_assert_close(ours, theirs, rtol, atol, ratio, check_device=False, check_dtype=False, **names)
            if count := int((ours.float().isnan() & ~theirs.float().isnan().to(ours.device)).sum()):
                raise AssertionError(f"{count} element(s) of output {index} were not written, or are NaN")
            if max_mismatched_ratio is None and (count := int(_far_off(ours, theirs, rtol, atol).sum())):
                raise AssertionError(f"{count} element(s) of output {index} are far from the reference")
