"""A clean install outside the checkout, and the commands that the README shows."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.running import ROOT, SHORT, run

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("install")]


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
    install = [*pip, "--python", programs / "python", "install"]
    subprocess.run([*install, wheel], check=True)
    assert size_mb(tmp_path / "env") < 300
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

    subprocess.run([*install, "--no-compile", f"{wheel}[vision]"], check=True)
    assert run(f"{programs}/loadtest run vision {quick}", work, out="d").stage["images_per_s"]


def test_init_replaces_nothing(tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/chat.py").write_text("mine")
    assert run("loadtest init", tmp_path, out=None).code == 0
    assert (tmp_path / "scenarios/chat.py").read_text() == "mine"
    assert (tmp_path / "scenarios/rag.py").exists()


def readme_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.strip()]


def test_the_readmes_commands_work(simulator, tmp_path):
    """As written, but for the address, and with flags added that make the stages short."""
    url, ran = simulator().url, 0
    shutil.copytree(ROOT / "scenarios", tmp_path / "scenarios")
    for words in readme_commands():
        if words == ["make", "demo"]:
            recipe = subprocess.check_output(
                ["make", "-sn", "--no-print-directory", "demo"], cwd=ROOT, text=True
            )
            words = ["loadtest", *recipe.replace("\\\n", "").partition("bin/loadtest")[2].split()]
        if words[0] not in ("loadtest", "locust"):
            assert words[0] in ("make", "pip", "source")
            continue
        command = shlex.join(words).replace("http://127.0.0.1:8000", url)
        if words[1] in ("run", "-f"):
            command += " --stage-time 1s --warmup-time 0.2s --time-budget 12s"
            command += " --headless" * (words[0] == "locust")
        result = run(command, tmp_path, out=None)
        assert result.code in (0, 4), result.text  # stages this short may be inconclusive
        ran += 1
    summaries = [json.loads(path.read_text()) for path in tmp_path.rglob("summary.json")]
    assert ran >= 6 and len(summaries) >= 4
    assert all(summary["complete"] and summary["stages"] for summary in summaries)


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}
