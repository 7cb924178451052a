"""Fresh installs work from a folder that holds a user's own trainer.py."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("pipeline", "store", "stages", "trainer", "scripts")


def run(*command, cwd, **variables):
    # Git's variables, as set inside a hook, would point it at the real repository.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))
    }
    environment |= {"OMP_NUM_THREADS": "1", **variables}  # several tests run at once
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source, CFLAGS="-O0")
    return next(source.glob("dist/*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "-m", "Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "compiler"), [(wheel, True), (git_url, False)])
def test_an_install_trains_on_the_digits(package, compiler, tmp_path):
    source, environment, home = tmp_path / "source", tmp_path / "environment", tmp_path / "home"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for file in [ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore", *ROOT.glob("LICENSE*")]:
        shutil.copy(file, source)
    home.mkdir()
    for name in FOLDERS:
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")

    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    packages = next(environment.glob("lib/*/site-packages"))
    # This lends pip and the dependencies. An editable Headrace is not lent: its .pth file is not read.
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(
        python,
        "-m",
        "pip",
        "install",
        *offline,
        "--ignore-installed",
        package(source),
        cwd=home,
        CC="/no/compiler",
    )
    assert any(packages.glob("headrace/stages/transforms/_kernel.*.so")) == compiler
    assert any(packages.glob("headrace/store/_samples/_scattered.*.so")) == compiler
    shutil.rmtree(source)

    locate = f"import importlib.util as u\nfor f in {FOLDERS}: print(u.find_spec('headrace.' + f).origin)"
    origins = run(python, "-c", locate, cwd=home).splitlines()
    assert origins == [str(packages / "headrace" / folder / "__init__.py") for folder in FOLDERS]
    sources = {file.relative_to(ROOT) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    installed = {file.relative_to(packages / "headrace") for file in (packages / "headrace").rglob("*.py")}
    assert installed == {file for file in sources if "benchmarks" not in file.parts}
    assert "CC BY 4.0" in (packages / "headrace/scripts/_training/digits.txt").read_text()

    run(environment / "bin" / "headrace", "train", cwd=home)
    records = map(json.loads, (home / "runs/digits-mlp-1/metrics.jsonl").read_text().splitlines())
    last = [record for record in records if record["mode"] == "validation"][-1]
    assert last["samples"] == 179
    assert last["accuracy"] >= 0.94
