"""The shape of the source's imports. `lint-imports` holds its layers."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("tilewright", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tilewright.ir.expr" in imports["tilewright.ir.stmt"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
