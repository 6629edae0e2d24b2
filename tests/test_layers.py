"""Imports point downward, and a class's name has one meaning."""

import ast
import collections
from pathlib import Path

import ltk_jax as ltk

PACKAGE = Path(ltk.__file__).parent
# From the bottom up. A module may import from its own folder, and from any earlier line.
LAYERS = """
    _base
    _numerics _tables
    losses kernels constraints _ridge
    _duality penalty _leaves
    operators
    tasks _learning
    _mkl _selection
    _sparse _continuous _multitask
    dual datasets estimators
    _io
    tuning
    plot
    __init__
    demo
"""
HEIGHTS = {name: h for h, line in enumerate(LAYERS.splitlines()) for name in line.split()}
TREES = {
    file.relative_to(PACKAGE): ast.parse(file.read_text(encoding="utf-8"))
    for file in PACKAGE.rglob("*.py")
}


def imported_parts(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in (f"{start}{alias.name}".split(".") for alias in node.names):
                if package == "ltk_jax":
                    yield rest[0] if rest and rest[0] in HEIGHTS else "__init__"


def test_imports_point_downward():
    upward = [
        f"{file} imports {other}"
        for file, tree in TREES.items()
        for own in [file.parts[0].removesuffix(".py")]
        for other in imported_parts(tree)
        if other != own and HEIGHTS[other] >= HEIGHTS[own]
    ]
    assert not upward


def test_each_problem_has_the_same_files():
    for folder in ("_mkl", "_sparse", "_continuous", "_multitask"):
        names = {file.stem for file in (PACKAGE / folder).glob("*.py")}
        assert {"fit", "arguments", "problem", "bounds", "results", "derivatives"} <= names


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = collections.Counter(x.name.lstrip("_") for x in classes if isinstance(x, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
