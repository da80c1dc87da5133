import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """import-linter compares siblings, and so misses a cycle through a package's own `__init__`."""
    graph = grimp.build_graph("towerflow", cache_dir=None, exclude_type_checking_imports=True)
    assert graph.direct_import_exists(importer="towerflow.train.loop", imported="towerflow.callbacks.base")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()
