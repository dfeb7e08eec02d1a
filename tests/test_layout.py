"""Packages import only from lower layers, and experiments use only public names."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = """__main__ cli api petab pipeline discovery result report storage inference runs runner
methods multistart solvers objective models equations parameters data ga backend search records
validation user_cache""".split()  # noqa: SIM905
# Lower layers that a layer must not import.
FORBIDDEN_IMPORTS = {
    "runner": {"methods", "objective"},
    "report": {"methods", "runner"},
    "methods": {"data"},
    "solvers": {"objective", "models"},
    "models": {"data", "ga"},
    "data": {"ga", "backend"},
}


def find_imports(path):
    """Yield the names that `path` imports, including in functions and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_imported_layers(path):
    return {name.split(".")[1] for name in find_imports(path) if name.startswith("gajax.")}


@pytest.mark.parametrize("part", LAYERS)
def test_layers_import_only_lower_layers(part):
    allowed_layers = set(LAYERS[LAYERS.index(part) :]) - FORBIDDEN_IMPORTS.get(part, set())
    for path in [*ROOT.glob(f"gajax/{part}.py"), *ROOT.glob(f"gajax/{part}/**/*.py")]:
        assert find_imported_layers(path) - {"__version__"} <= allowed_layers, path


def test_every_package_is_assigned_a_layer():
    package_names = {
        path.relative_to(ROOT / "gajax").parts[0] for path in ROOT.glob("gajax/**/*.py")
    }
    assert {package_name.removesuffix(".py") for package_name in package_names} - {
        "__init__"
    } <= set(LAYERS)


def test_experiments_use_public_names():
    import gajax

    inspects_programs = ROOT / "experiments/benchmarks/gpu_compile.py"
    for path in set(ROOT.glob("experiments/**/*.py")) - {inspects_programs}:
        assert find_imported_layers(path) <= set(gajax.__all__), path
