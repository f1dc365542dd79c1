from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too. import-linter's layers order only the packages."""
    graph = grimp.build_graph("regraft", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "regraft.vllm.heads" in imports["regraft.vllm.model"], "late imports are not seen"
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(f"These modules import each other: {' → '.join(reversed(error.args[1]))}")
