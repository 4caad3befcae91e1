"""What import-linter cannot see."""

import ast
import re

from conftest import ROOT

PUBLIC = re.compile(r"mer_plugin(\.objectives|\.adapters\..*)?$")


def read_imports(path):
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))
    return [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


def test_adapters_and_examples_use_public_names_only():
    paths = [*ROOT.glob("adapters/*.py"), *ROOT.glob("examples/*.py")]
    modules = {
        name for path in paths for name in read_imports(path) if name.startswith("mer_plugin")
    }
    assert modules and [name for name in modules if not PUBLIC.match(name)] == []


def test_private_torch_calls_stand_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|\._(version|buffers|input_metadata)\b")
    users = {
        p.parent.name
        for p in ROOT.glob("mer_plugin/**/*.py")
        if private.search(p.read_text("utf-8"))
    }
    assert users == {"_torch"}


def test_every_package_is_installed():
    listed = set(
        re.findall(r'^    "(mer_plugin[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M)
    )
    packages = {
        ".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("mer_plugin/**/__init__.py")
    }
    assert listed == packages | {"mer_plugin.adapters"}
