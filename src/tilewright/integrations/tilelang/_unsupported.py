"""Names of TileLang's that import and resolve, and refuse when called: programs often import what they never use."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from tilewright.language.ops.unsupported import Unsupported


class _Importer:
    """The last resort of `import`: it makes up the missing submodules of `packages`."""

    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = name.rpartition(".")[0] in self.packages
        return ModuleSpec(name, self, is_package=True) if ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = all_the_rest(module.__name__)


_IMPORTER = _Importer()
sys.meta_path.append(_IMPORTER)


def all_the_rest(module: str) -> Callable[[str], object]:
    """A `__getattr__` for `module` that makes each name and submodule that it lacks an unsupported one."""
    _IMPORTER.packages.add(module)

    def attribute(name: str) -> object:
        if not name.startswith("_") and PathFinder.find_spec(
            f"{module}.{name}", vars(sys.modules[module]).get("__path__", [])
        ):
            return import_module(f"{module}.{name}")
        return Unsupported(module, "this part of TileLang").__getattr__(name)

    return attribute
