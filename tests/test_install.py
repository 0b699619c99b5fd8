"""A clean install outside the checkout."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.running import ROOT, SHORT, run

OURS = ("loadtest", "servers", "scenarios")

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("install")]

# Compiling takes minutes, and makes an install this many times as large.
WITH_BYTECODE = 1.4


def size_mb(folder):
    return (
        sum(p.stat().st_size for p in folder.rglob("*") if p.is_file() and not p.is_symlink()) / 1e6
    )


@pytest.mark.slow
def test_the_wheel_works_in_a_clean_environment(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    programs, work = tmp_path / "env/bin", tmp_path / "work"
    install = [*pip, "--python", programs / "python", "install", "--no-compile"]
    subprocess.run([*install, wheel], check=True)
    assert size_mb(tmp_path / "env") < 300 / WITH_BYTECODE
    work.mkdir()

    quick = f"-u 2 {SHORT}"
    assert run(f"{programs}/loadtest run chat {quick}", work, out="a").stage["requests"]["ok"]
    assert (work / "a/report.html").exists()
    without = run(f"{programs}/loadtest run vision", work, out="b")
    assert without.code == 2 and "vision extra" in without.text

    assert run(f"{programs}/loadtest init", work, out=None).code == 0
    assert list((work / "grafana").rglob("*.json")) and (work / "budget.toml").exists()
    copied = run(f"{programs}/locust -f scenarios/chat.py --headless {quick}", work, out="c")
    assert copied.stage["requests"]["ok"]

    subprocess.run([*install, f"{wheel}[vision]"], check=True)
    assert run(f"{programs}/loadtest run vision {quick}", work, out="d").stage["images_per_s"]


def test_init_replaces_nothing(tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/chat.py").write_text("mine")
    assert run("loadtest init", tmp_path, out=None).code == 0
    assert (tmp_path / "scenarios/chat.py").read_text() == "mine"
    assert (tmp_path / "scenarios/rag.py").exists()


def test_every_package_that_the_source_imports_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        n for name, some in project["optional-dependencies"].items() if name != "dev" for n in some
    ]
    declared, providers = {*map(plain, project["dependencies"] + extras)}, packages_distributions()
    imported = set()
    for file in (f for top in OURS for f in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            imported |= {name.partition(".")[0] for name in names}
    outside = imported - sys.stdlib_module_names - {*OURS}
    assert [n for n in outside if not declared & {*map(plain, providers.get(n, [n]))}] == []
