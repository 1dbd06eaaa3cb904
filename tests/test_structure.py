"""The shape of the package: its imports and its names."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
NODES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_bytes()))
    )
    for path in ROOT.glob("l2ejax/**/*.py")
}


def imported(nodes):
    """Inside functions and under TYPE_CHECKING as well."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in NODES else node.module for name in names)


def test_no_module_imports_itself_through_others():
    graph = {module: set(imported(nodes)) for module, nodes in NODES.items()}
    assert "l2ejax.models.numeric" in graph["l2ejax.models.base"]
    TopologicalSorter(graph).prepare()  # a CycleError lists the circle


def test_no_two_classes_share_a_name():
    classes = (node for nodes in NODES.values() for node in nodes if isinstance(node, ast.ClassDef))
    counts = Counter(node.name for node in classes)
    assert {name: count for name, count in counts.items() if count > 1} == {}


def test_a_fit_and_its_summary_import_no_optional_library():
    code = (
        "import sys, l2ejax as l2\n"
        "l2.fit(l2.Normal(), [1, 2, 4, 7], criterion=l2.MLE()).summary()\n"
        "assert not {'matplotlib', 'pandas', 'pyarrow', 'scipy.optimize'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
