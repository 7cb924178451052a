"""Which folder may import which."""

import ast
import importlib
import importlib.util
import re
import subprocess
import sys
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
#: Each folder's parts, from the bottom. A part imports only from rows before its own.
LAYERS = {
    "pipeline": [
        "_bar _checks _cargo _buffers _interruption _interval",
        "_measuring _tasks _retries",
        "_verdict _mailbox _stalls _stragglers _turn",
        "_statistics _tuning",
        "_threads _stage",
        "_life _background _consumer",
        "_host",
        "_actors",
        "_run",
        "_handoff _in_place",
        "_pipeline",
    ],
    "store": ["_waits _mounts", "_ranks", "_samples _checkpoints"],
    "stages": [
        "_data",
        "_views",
        "_orders _formats",
        "transforms",
        "_fetching",
        "_processes",
        "_transfer",
        "_loader",
    ],
    "trainer": [
        "_checks",
        "_team",
        "_metrics initializers",
        "_layouts",
        "_model",
        "_state",
        "_reporting",
        "_resuming",
        "_loops",
        "_callbacks _tournament",
        "_trainer _adapters",
    ],
    "scripts": [
        "_options _ranks _reading",
        "_terminal",
        "_columns _new_store _texts _viewing",
        "_fields _new_table",
        "_tokenizing _training",
        "_convert _inspect _monitor _predict _report",
        "_main",
        "__main__ benchmarks examples",
    ],
}
#: A folder's two lists of names: for users, and for the other folders.
FRONTS = ("__init__", "_internal")
#: Other libraries' underscored names. Those of named tuples and of `os` are documented.
OF_LIBRARIES = {
    "_non_persistent_buffers_set",
    "_asdict",
    "_exit",
    "_fields",
    "_make",
    "_replace",
    "_current_frames",
    "_getframe",
    "_register_atexit",
}
#: What Lightning, torch, torchmetrics, xarray and multiprocessing offer in no public way.
OF_LIBRARIES |= {"_accelerator_connector", "_in_memory"}
OF_LIBRARIES |= {"_base", "_cdata", "_disable_dynamo", "_foreach_copy_", "_foreach_mul_", "_modules"}
OF_LIBRARIES |= {"_reductions", "_update_count", "_values", "_version", "_indices", "_metadata"}
OF_LIBRARIES |= {
    "_get_sequence_number_for_group",
    "_Options",
    "_devices",
    "_threads",
    "_timeout",
    "_source_rank",
    "_run_after_forkers",
    "_run_finalizers",
    "_finalizer_registry",
}
HEAVY = {"torch", "mpi4py", "zarr", "tensorstore"}


def package_of(file):
    return ".".join(["headrace", *file.parent.relative_to(ROOT).parts])


def part_of(file):
    return Path(file.relative_to(ROOT).parts[1]).stem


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
    code = "import sys; from headrace.pipeline import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split())
    assert "headrace.pipeline" in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize("folder", LAYERS)
def test_a_part_imports_only_those_below_it(folder):
    row_of = {part: row for row, parts in enumerate(LAYERS[folder]) for part in parts.split()}
    assert {part_of(file) for file in (ROOT / folder).rglob("*.py")} - set(FRONTS) == set(row_of)
    upward = []
    for where, name, _ in imports(folder):
        part = part_of(ROOT / where.partition(":")[0])
        if part not in FRONTS and name[:2] == ["headrace", folder] and name[2] != part:
            upward += [where] * (row_of.get(name[2], len(row_of)) >= row_of[part])
    assert upward == []


@pytest.mark.parametrize("folder", ["store", "stages", "trainer"])
def test_a_folder_uses_only_what_the_others_list_for_it(folder):
    for where, name, _ in imports_from_other_folders(folder):
        public = importlib.import_module(".".join(name[:2])).__all__
        assert name[2] == "_internal" or (len(name) == 3 and name[2] in public), where


@pytest.mark.parametrize("folder", ["pipeline", "store", "stages"])
def test_a_folder_lists_only_what_the_others_use(folder):
    used = {
        name[3] for other in MAY_IMPORT for _, name, _ in imports(other) if name[1:3] == [folder, "_internal"]
    }
    listed = vars(importlib.import_module(f"headrace.{folder}._internal"))
    assert [name for name in listed if not name.startswith("__") and name not in used] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_no_part_uses_the_private_attributes_of_another(folder):
    """An underscored attribute of another object must be one that the same part defines."""
    defined, used = set(), []
    for file in sorted((ROOT / folder).rglob("*.py")):
        # The files directly in a folder are one package.
        part = part_of(file) if file.parent != ROOT / folder else ""
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined.add((part, node.name))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add((part, node.id))
            elif isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr):
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    used.append((part, node.attr, f"{file.relative_to(ROOT)}:{node.lineno}"))
                elif isinstance(node.ctx, ast.Store):
                    defined.add((part, node.attr))
    foreign = [f"{where} {name}" for part, name, where in used if (part, name) not in defined]
    assert [each for each in foreign if each.split()[1] not in OF_LIBRARIES] == []
