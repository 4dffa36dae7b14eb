"""Which of a project's files a copy step takes, and that none of them lands in dockerfiles/."""

import json
import subprocess

import pytest

from builder.build.image import context_checksum
from builder.dockerfile import step_tool

FAMILY = "dockerfiles/v0.5.22-cu130"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def render(stack, source="app"):
    stack.set("image.toml", "image", "steps", [{"copy": {"from": source, "to": "/app"}}])
    return stack.run("render", "--arch", "amd64")


def listed(stack, source="app"):
    result = render(stack, source)
    assert result.exit_code == 0, result.stderr
    return json.loads((stack.folder / FAMILY / "steps/1.json").read_text())["files"]


@pytest.fixture
def own(unbuilt_stack):
    write(unbuilt_stack.folder, {"app/main.py": "private-code", "app/.env": "private-token"})
    return unbuilt_stack


@pytest.mark.parametrize("repository", [False, True])
@pytest.mark.parametrize(
    "ignore",
    [
        {".dockerignore": "\ufeff**/.env\r\n"},
        {".dockerignore": "*\n!app/main.py\n"},
        {"app/.dockerignore": ".*"},
        {".gitignore": ".env\n"},
        {".gitignore": "app/*\n!app/main.py\n"},
        {".gitignore": "/app/\n.env\n"},
    ],
)
def test_an_ignored_file_reaches_neither_the_folder_nor_the_build(own, ignore, repository):
    write(own.folder, ignore)
    if repository:
        git(own.folder, "init")
    assert listed(own) == ["main.py"]
    assert not any("private-" in p.read_text() for p in (own.folder / FAMILY).rglob("*") if p.is_file())
    before = context_checksum(own.project.spec, own.lock("amd64"))
    write(own.folder, {"app/.env": "another"})
    assert context_checksum(own.project.spec, own.lock("amd64")) == before


def test_git_is_asked_in_the_checkout_above_and_in_those_inside(own):
    write(own.folder, {"app/lib/.gitignore": "key", "app/lib/key": "", "app/kept.env": ""})
    git(own.folder.parent, "init")
    git(own.folder / "app/lib", "init")
    write(own.folder.parent, {".git/info/exclude": "*.env\n"})
    git(own.folder, "add", "--force", "app/kept.env")
    assert listed(own) == ["kept.env", "lib/", "lib/.gitignore", "main.py"]


def test_a_file_that_a_step_names_is_copied_unless_dockerignore_has_it(own):
    write(own.folder, {".gitignore": ".env"})
    assert render(own, "app/.env").exit_code == 0
    write(own.folder, {".dockerignore": "app"})
    for source in ("app", "app/.env"):
        result = render(own, source)
        assert result.exit_code == 2 and "ignores all that this step would copy" in result.stderr


def test_an_ignored_folder_stays_only_for_what_is_brought_back(own):
    write(own.folder, {"app/a/keep": "", "app/a/drop": "", "app/b/drop": ""})
    write(own.folder, {".dockerignore": "app/*\n!**/keep\n"})
    assert listed(own) == ["a/", "a/keep"]


def test_the_folder_follows_the_files_names_and_its_header_names_the_project(own):
    assert "app/main.py" in listed(own, ".") and listed(own, ".") == listed(own, ".")
    assert "--build-context project=../.. ." in (own.folder / FAMILY / "Dockerfile").read_text()
    (bake,) = json.loads(own.run("export", "--format", "bake", "--arch", "amd64").stdout)["target"].values()
    assert (bake["context"], bake["contexts"]) == (FAMILY, {"project": "."})
    write(own.folder, {"app/main.py": "edited"})
    assert own.run("render", "--arch", "amd64", "--check").exit_code == 0
    write(own.folder, {"app/new.py": ""})
    assert "1.json is stale" in own.run("render", "--arch", "amd64", "--check").stderr


def test_a_plain_build_copies_only_what_is_listed(own, tmp_path):
    write(own.folder, {".gitignore": ".env", "app/my $dir/a/b": "b", "app/my $dir/.env": ""})
    listed(own, "app/my $dir")
    assert "--mount=from=project,source=/app," in (own.folder / FAMILY / "Dockerfile").read_text()
    image = tmp_path / "image"
    step_tool.copy(own.folder / FAMILY / "steps/1.json", own.folder / "app", str(image), None, None, None)
    assert sorted(image.rglob("*")) == [image / "a", image / "a/b"]
