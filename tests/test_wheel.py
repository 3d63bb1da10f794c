"""The wheel holds every module, with `envs` and `agents` inside the package and nothing beside it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import ROOT

FOLDERS = ("rlsched", "envs", "agents")

pytestmark = pytest.mark.skipif(not (ROOT / "pyproject.toml").exists(), reason="needs the source tree")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files in its tree."""
    copy = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_the_sources_and_nothing_else(source, wheel):
    expected = {
        Path("" if name == "rlsched" else "rlsched", Path(folder, file).relative_to(source)).as_posix()
        for name in FOLDERS
        for folder, _, files in os.walk(source / name)
        for file in files
    }
    assert {"rlsched/envs/__init__.py", "rlsched/agents/__init__.py", "rlsched/py.typed"} <= expected
    assert 0 < wheel.getinfo("rlsched/agents/weights/cpu.safetensors").file_size < 5e6
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_installs_the_command(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert "rlsched = rlsched.cli:main" in wheel.read(name).decode()
    assert "[torch_dynamo_backends]\nrlsched = " in wheel.read(name).decode()
