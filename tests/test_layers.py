import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

LAYERS = """cli brief plot tables.fit tables.results tables.advice tables.fitting tables.readers
studies montecarlo examples dynamic defence planning estimators sampling choice numerics checks
_backend progress storage hints escaping"""


def read_imports(file):
    """Every dotted name that the file imports, also inside a function."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def import_graph():
    """Maps each module of nljax to those that it imports."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in ROOT.glob("nljax/**/*.py")
    }

    def find_module(name):
        return name if name in files else name.rpartition(".")[0]

    return {
        module: set(map(find_module, read_imports(file))) & files.keys()
        for module, file in files.items()
    }


def find_layer_index(module):
    """The package as a whole counts as the top layer, so only the command may import it."""
    prefixes = [f"nljax.{layer}." for layer in LAYERS.split()]
    if module in ("nljax", "nljax.tables"):
        return 0
    (index,) = (k for k, prefix in enumerate(prefixes) if f"{module}.".startswith(prefix))
    return index


def test_imports_point_down(import_graph):
    for module, imports in import_graph.items():
        for name in imports:
            assert find_layer_index(name) >= find_layer_index(module), f"{module} imports {name}"


def test_there_is_no_import_cycle(import_graph):
    assert "nljax.choice.nests" in import_graph["nljax.choice.model"]
    graphlib.TopologicalSorter(import_graph).prepare()  # Raises CycleError, which names the cycle.


def test_readers_import_no_estimator(import_graph):
    readers = [module for module in import_graph if module.startswith("nljax.tables.readers.")]
    imports = set().union(*map(import_graph.get, readers))
    assert readers
    assert not {name for name in imports if name.startswith("nljax.estimators")}


def test_package_and_command_import_no_heavy_library():
    program = "import sys, nljax.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"distributed", "matplotlib", "pandas", "scipy", "xarray"} & set(modules)
