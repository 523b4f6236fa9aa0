"""These change nothing, since every program is simplified as it is compiled."""

from typing import TypeVar

Function = TypeVar("Function")


def apply_simplify(func: Function, inline_let: bool = False) -> Function:
    return func


simplify_prim_func = apply_simplify
