"""Which parts of the package may import which."""

import ast
import graphlib
import importlib.util

import pytest
from processes import PACKAGE, run_python

# Each package may import only those before it.
LAYERS = (
    *("runtime", "ir", "transforms", "passes", "schedules", "codegen", "artifacts", "frontend"),
    *("ops", "integrations", "check", "tune", "bench", "cli"),
)
WITHOUT_TVM = ("runtime", "ir", "transforms", "passes", "artifacts", "ops", "integrations")


def imported_names(path):
    """Yield what a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_package_has_its_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("part", LAYERS)
def test_import_directions(part):
    imports = [(p.name, name) for p in (PACKAGE / part).rglob("*.py") for name in imported_names(p)]
    assert any(name.startswith("tvmops.") for _, name in imports)
    above = [f"tvmops.{name}." for name in LAYERS[LAYERS.index(part) + 1 :]]
    forbidden = (*above, *["tvm."] * (part in WITHOUT_TVM))
    assert [(file, name) for file, name in imports if f"{name}.".startswith(forbidden)] == []


def test_no_modules_import_each_other():
    paths = [*PACKAGE.glob("*.py"), *(p for part in LAYERS for p in (PACKAGE / part).rglob("*.py"))]
    parts = {path: path.relative_to(PACKAGE.parent).with_suffix("").parts for path in paths}
    modules = {".".join(parts[path]).removesuffix(".__init__"): path for path in paths}
    needs = {
        module: {n if n in modules else n.rpartition(".")[0] for n in imported_names(path)}
        for module, path in modules.items()
    }
    assert "tvmops.runtime.plan" in needs["tvmops.runtime.operator"]
    graphlib.TopologicalSorter(needs).prepare()  # Its CycleError names the modules.


def test_the_runtime_imports_no_array_library_but_numpy():
    names = {name for path in (PACKAGE / "runtime").rglob("*.py") for name in imported_names(path)}
    assert not {name.partition(".")[0] for name in names} & {"torch", "cupy", "jax"}


def test_importing_the_package_imports_nothing_heavy():
    modules = set(run_python("import sys, tvmops; print(*sys.modules)").split())
    assert "tvmops" in modules
    assert not modules & {"tvm", "torch", "jax"}
