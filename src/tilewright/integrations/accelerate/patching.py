"""Replaces a method of one module, in such a way that no copy of the module calls the original's."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tilewright.integrations.accelerate.hooks import innermost_slot


class Patch:
    """An attribute of a module that hides a method. `original` is the attribute that was there before, if any."""

    original: Callable[..., Any] | None

    @property
    def is_copied(self) -> bool:
        """Whether a deep copy or a pickle of the module gets such a patch too."""
        return True

    @staticmethod
    def prepare(module: nn.Module) -> None:
        vars(module).update(
            {name: _Unpatched(module, name) for name in ("__getstate__", "_replicate_for_data_parallel")}
        )

    def remove(self, module: nn.Module, name: str) -> None:
        table, key = innermost_slot(module, name)
        if table.get(key) is self:
            del table[key]
            if self.original is not None or key != name or table is not vars(module):
                table[key] = self.original or getattr(type(module), name).__get__(module)


def install(module: nn.Module, name: str, patch: Patch) -> None:
    vars(module)[name] = patch


def install_innermost(module: nn.Module, patch: Patch) -> None:
    """As the `forward` that the module's hooks wrap."""
    table, key = innermost_slot(module)
    table[key] = patch


def _without_patches(attributes: dict[str, Any], is_kept: Callable[[Patch], bool]) -> dict[str, Any]:
    found = {name: each for name, each in attributes.items() if not isinstance(each, _Unpatched)}
    for name, each in list(found.items()):
        if isinstance(each, Patch) and not is_kept(each):
            del found[name]
            found.update({} if each.original is None else {name: each.original})
    return found


class _State(dict[str, Any]):
    """`copy.copy` takes its items, which have no patch. `copy.deepcopy` and `pickle` make patches of their own."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__(_without_patches(attributes, lambda _: False))
        self._deep = _without_patches(attributes, lambda patch: patch.is_copied)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self._deep.items())


class _Unpatched:
    """Stands for one of the methods by which a module's attributes are shared with a shallow copy."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name = module, name

    def __call__(self) -> Any:
        found = getattr(type(self._module), self._name)(self._module)
        if isinstance(found, nn.Module):
            found.__dict__ = _without_patches(vars(found), lambda _: False)
        return _State(found) if type(found) is dict else found
