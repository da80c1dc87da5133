"""The architecture page names real code, and counts its lines truly."""

import ast
import re

from tests.support.kit import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = ROOT / "towerflow"


def lines_of(file, names):
    """The lines of the classes and functions with these names, docstrings and blank lines included."""
    nodes = ast.walk(ast.parse((PACKAGE / file).read_text()))
    found = [node for node in nodes if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name in names]
    assert {node.name for node in found} == set(names), file
    return sum(node.end_lineno - node.lineno + 1 for node in found)


def test_the_reading_list_is_as_long_as_it_says():
    rows = re.findall(r"^\| `([\w/]+\.py)` \| (.*) \| (\d+) \|$", PAGE, re.MULTILINE)
    counted = {file: lines_of(file, re.findall(r"`(\w+)`", names)) for file, names, _ in rows}
    assert {file: int(said) for file, _, said in rows if abs(int(said) - counted[file]) > 20} == {}, counted
    assert 1000 < sum(counted.values()) < 1750


def test_every_file_that_it_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert named and [file for file in named if not any(PACKAGE.rglob(file))] == []


def test_every_class_has_a_docstring():
    nodes = ((path.name, node) for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    classes = [(file, node) for file, node in nodes if isinstance(node, ast.ClassDef)]
    assert classes and [(file, node.name) for file, node in classes if not ast.get_docstring(node)] == []
