"""The examples assert their own results, and the manual's Python and its tutorials have to run as they are printed."""

import os
import re
import runpy
import subprocess
import sysconfig

import pytest
import torch

from tests import ROOT

# One trains for minutes, and the other downloads a model.
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if path.stem not in ("demo", "hugging_face"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL_TUTORIAL, AGENT_TUTORIAL = ROOT / "docs" / "tutorial-model.md", ROOT / "docs" / "tutorial-agent.md"
REFERENCE = [page for page in PAGES if page not in (MODEL_TUTORIAL, AGENT_TUTORIAL)]


def blocks_in(page):
    """Each fenced block, as its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def python_in(page):
    return [text for language, text in blocks_in(page) if language == "python"]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def run_python_of(page, folder):
    (script := folder / "page.py").write_text("\n".join(python_in(page)), encoding="utf-8")
    return runpy.run_path(str(script), run_name="__main__")


def assert_prints_what_it_quotes(page, printed, phrases):
    for phrase in phrases:
        assert f"`{phrase}`" in prose_of(page) and phrase in printed, phrase


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", [*filter(python_in, REFERENCE)], ids=lambda page: page.stem)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_of(page, tmp_path)


@pytest.mark.slow
def test_the_model_tutorial_shows_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()  # It remembers which sizes of a Sequential have varied.
    assert {language for language, _ in blocks_in(MODEL_TUTORIAL)} == {"python"}
    names = run_python_of(MODEL_TUTORIAL, tmp_path)
    printed = capsys.readouterr().out
    assert len(names["report"].rows) == 6  # Three for the first shape, and three for the range.
    assert "first call of its plan, which is checked against it': 2" in printed
    assert_prints_what_it_quotes(MODEL_TUTORIAL, printed, ["calls of graphs ran in kernels", "missed"])


@pytest.mark.slow
def test_the_agent_tutorial_shows_what_it_says(tmp_path):
    """Its shell blocks are run in order, and a Python block is saved under the name in its first line."""
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    printed = ""
    for language, text in blocks_in(AGENT_TUTORIAL):
        if language == "python":
            (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
            continue
        assert language == "sh"
        done = subprocess.run(["sh", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        printed += done.stdout + done.stderr
    assert_prints_what_it_quotes(AGENT_TUTORIAL, printed, ["kernels timed", "reward", "x random search"])
    assert "guided by: policy from runs/first" in printed
    for method in ("policy", "random", "prior", "my_agent:HillClimb"):
        assert f"\n| {method} |" in printed
    assert (tmp_path / "runs" / "first-evaluation" / "curves.svg").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall("^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_paths_in_the_repository_exist(page):
    folders = "rlsched|envs|agents|tests|benchmarks|examples|policy|docs"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[a-z_][\w/.-]*", page.read_text(encoding="utf-8"))
    assert not [path for path in paths if not (ROOT / path.rstrip(".")).exists()]
