"""Which folder may import which."""

import ast
import importlib
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MAY_IMPORT = {
    "pipeline": set(),
    "store": {"pipeline"},
    "stages": {"pipeline", "store"},
    "trainer": {"pipeline", "store", "stages"},
    "scripts": {"pipeline", "store", "stages", "trainer"},
}
HEAVY = {"torch", "mpi4py", "zarr", "tensorstore"}


def package_of(file):
    return ".".join(["headrace", *file.parent.relative_to(ROOT).parts])


def imports(folder):
    """For each import in a folder: where it is, the parts of its full name, and whether it is relative."""
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                prefix, relative = [], False
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package_of(file))
                prefix, relative = module.split("."), node.level > 0
            else:
                continue
            for alias in node.names:
                yield f"{file.relative_to(ROOT)}:{node.lineno}", prefix + alias.name.split("."), relative


def imports_from_other_folders(folder):
    found = imports(folder)
    return [(where, name, relative) for where, name, relative in found if is_elsewhere(name, folder)]


def is_elsewhere(name, folder):
    return name[0] == "headrace" and name[1:2] != [folder]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    found = imports_from_other_folders(folder)
    assert [where for where, name, _ in found if name[1] not in MAY_IMPORT[folder]] == []


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_no_folder_is_imported_by_its_bare_name(folder):
    # That would find the user's own trainer.py or pipeline.py.
    assert [where for where, name, _ in imports(folder) if name[0] in MAY_IMPORT] == []


@pytest.mark.parametrize("folder", ["pipeline", "store", "stages", "trainer"])
def test_the_library_imports_itself_relatively(folder):
    assert [
        where for where, name, relative in imports(folder) if name[0] == "headrace" and not relative
    ] == []


def test_scripts_import_public_names_as_users_do():
    found = imports_from_other_folders("scripts")
    assert found
    for where, name, relative in found:
        assert not relative, where
        for depth in range(2, len(name)):
            assert name[depth] in importlib.import_module(".".join(name[:depth])).__all__, where


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_every_exported_name_exists(folder):
    package = importlib.import_module(f"headrace.{folder}")
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_the_engine_loads_no_torch_mpi_or_zarr(tmp_path):
    assert [where for where, name, _ in imports("pipeline") if name[0] in HEAVY] == []
    code = "import sys, headrace.pipeline; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split())
    assert "headrace.pipeline" in loaded
    assert not loaded & HEAVY


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"][
        "packages"
    ]
    present = {package_of(file) for folder in MAY_IMPORT for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == present
