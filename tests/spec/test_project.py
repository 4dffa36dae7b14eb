import json
import os
from pathlib import Path

import pytest

from builder import api
from tests.helpers.cli import gpubake
from tests.helpers.wheels import make_wheel


@pytest.fixture
def inside(project, index, monkeypatch):
    """The current folder, two levels below the project, with constraints of pip's on the way."""
    index.add("app", "1")
    index.add("uv", "1")
    folder = project.root / "service/deploy"
    folder.mkdir(parents=True)
    (folder.parent / "constraints").mkdir()
    (folder.parent / "constraints/base.txt").write_text("app<2")
    monkeypatch.chdir(folder)
    return folder


def test_commands_in_a_subfolder_use_the_project(project, inside):
    assert gpubake("lock", "--arch", "amd64", "--check").exit_code == 1
    assert gpubake("lock", "--arch", "amd64").stdout.startswith("../../constraints/locks/")
    assert project.run("lock", "--check").exit_code == 0
    assert gpubake("export", "--arch", "amd64", "--format", "requirements", "-o", "out").exit_code == 0
    assert "app==1" in (inside / "out").read_text()
    assert gpubake("render", "--arch", "amd64").exit_code == 0
    assert project.run("render", "--check").exit_code == 0
    assert [path.name for path in inside.iterdir()] == ["out"]


def test_a_relative_path_starts_from_the_current_folder(inside):
    wheel = make_wheel(inside, "app", "2")
    answer = json.loads(gpubake("lock", "--arch", "amd64", "--json", "--wheel", wheel.name).stdout)
    assert [package["version"] for package in answer["packages"]] == ["2"]


def test_the_api_finds_the_project_too(project, inside, tmp_path_factory):
    link = tmp_path_factory.mktemp("elsewhere") / "link"
    link.symlink_to(inside)
    for start in (".", inside, link):
        assert list(api.resolve(start, arch="amd64").packages) == ["app"]
    assert api.render(arch="amd64").resolve().is_relative_to(project.root / "dockerfiles")


def test_init_starts_a_project_where_it_is_run_and_the_nearest_wins(project, inside):
    assert gpubake("init", "--schema").exit_code == 0
    assert (project.root / "constraints/schema.json").is_file()
    assert gpubake("init").exit_code == 0
    assert Path("constraints/own.toml").is_file()
    assert "sglang" in gpubake("-C", "constraints", "why", "stack.name").stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_strangers_project_above_is_refused(project, inside):
    os.chown(project.root / "constraints", 1234, 1234)
    assert "belongs to another user" in gpubake("targets").stderr
    assert project.run("targets").exit_code == 0
    os.chown(inside, 1234, 1234)
    assert gpubake("targets").exit_code == 0
