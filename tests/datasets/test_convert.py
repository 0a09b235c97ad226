"""The code that converts one record has nowhere to keep anything for the next."""

import ast

import pytest

from tests.support.data import ROOT

DATASETS = ROOT / "privateset" / "datasets"
MODULES = [*sorted((DATASETS / "convert").glob("*.py")), DATASETS / "encodings.py"]


def ways_to_keep_state(source):
    """The lines that rebind or change a module's names, cache a result, or read the findings of other records."""
    tree = ast.parse(source)
    assignments = [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    shared = {name.id for node in assignments for name in ast.walk(node) if isinstance(name, ast.Name)}
    added_to = {id(node.target.value) for node in ast.walk(tree) if is_added_item(node)}
    lines = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            lines.add(node.lineno)
        if isinstance(node, ast.FunctionDef) and "cache" in " ".join(map(ast.unparse, node.decorator_list)):
            lines.add(node.lineno)
        if not (isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name)):
            continue
        attribute = getattr(node, "attr", None)
        changes = isinstance(node.ctx, ast.Store) or attribute in ("add", "append", "extend", "setdefault", "update")
        if changes and node.value.id in (*shared, "options", "self"):
            lines.add(node.lineno)
        if node.value.id == "findings" and attribute not in ("notice", "source") and id(node) not in added_to:
            lines.add(node.lineno)
    return sorted(lines)


def is_added_item(node):
    return isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Subscript)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.name)
def test_a_converter_keeps_no_state(module):
    assert ways_to_keep_state(module.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "planted",
    [
        "def f(x):\n    global last",
        "SEEN = {}\ndef f(x):\n    SEEN[x] = 1",
        "SEEN = []\ndef f(x):\n    SEEN.append(x)",
        "@functools.cache\ndef f(x): ...",
        "def f(x, findings):\n    return x * findings.tallies['a']",
    ],
)
def test_planted_state_is_found(planted):
    assert len(ways_to_keep_state(planted)) == 1
