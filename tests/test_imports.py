"""Which parts of the package may import which."""

import ast
import importlib.util

import pytest
from processes import PACKAGE, run_python

ON_TOP = ("tvmops.cli", "tvmops.bench", "tvmops.check")
FORBIDDEN = {
    "runtime": ("tvmops.compiler", "tvmops.ops", "tvmops.tune", "tvmops.schedules", "tvm", *ON_TOP),
    "ops": ("tvmops.schedules", "tvm", *ON_TOP),
    "schedules": ("tvmops.ops", *ON_TOP),
    "compiler": ("tvmops.ops", *ON_TOP),
}


def imported_names(path):
    """Yield what a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", FORBIDDEN)
def test_import_directions(part):
    imports = [(p.name, name) for p in (PACKAGE / part).rglob("*.py") for name in imported_names(p)]
    assert any(name.startswith("tvmops.") for _, name in imports)
    forbidden = tuple(f"{name}." for name in FORBIDDEN[part])
    assert [(file, name) for file, name in imports if f"{name}.".startswith(forbidden)] == []


def test_importing_the_package_imports_nothing_heavy():
    modules = set(run_python("import sys, tvmops; print(*sys.modules)").split())
    assert "tvmops" in modules
    assert not modules & {"tvm", "torch", "jax"}
