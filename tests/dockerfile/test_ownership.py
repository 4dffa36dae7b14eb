"""What `render` may remove or overwrite in a family's folder."""

import shutil
import subprocess
import sys

import pytest

from tests.dockerfile.test_copies import FAMILY, render, write

MINE = dict.fromkeys(
    ["amd64/notes.txt", "arm64/a.json", "steps/mine/a", "steps/.draft.tmp", "bake.py"], "mine"
)


@pytest.fixture
def own(unbuilt_stack):
    write(unbuilt_stack.folder, {"app/main.py": "code", "app/.env": "token", ".gitignore": ".env"})
    assert render(unbuilt_stack).exit_code == 0
    return unbuilt_stack


def without_steps(stack, *flags):
    stack.set("image.toml", "image", "steps", [])
    return stack.run("render", "--arch", "amd64", *flags)


@pytest.mark.parametrize("manifest", [True, False])
def test_only_generated_files_are_removed(own, manifest):
    folder = own.folder / FAMILY
    write(folder, MINE)
    if not manifest:
        (folder / ".gpubake.sha256").unlink()
    assert "step.py is left over" in without_steps(own, "--check").stderr
    assert without_steps(own).exit_code == 0 and without_steps(own, "--check").exit_code == 0
    assert {name: (folder / name).read_text() for name in MINE} == MINE
    assert not (folder / "step.py").exists() and not (folder / "steps/1.json").exists()


def test_a_generated_file_that_was_edited_is_not_removed(own):
    write(own.folder / FAMILY, {"step.py": "mine now"})
    assert without_steps(own).exit_code == 0
    assert (own.folder / FAMILY / "step.py").read_text() == "mine now"
    assert not (own.folder / FAMILY / "steps").exists()


def test_nothing_is_removed_or_written_through_a_link(own, tmp_path):
    steps = own.folder / FAMILY / "steps"
    elsewhere = steps.rename(tmp_path / "elsewhere")
    steps.symlink_to(elsewhere)
    before = (elsewhere / "1.json").read_text()
    refused = render(own, "app/main.py")
    assert refused.exit_code == 2 and str(steps) in refused.stderr
    assert without_steps(own).exit_code == 0
    assert (steps / "1.json").read_text() == before


@pytest.mark.parametrize("name", ["Dockerfile", "amd64/lock.toml", "amd64"])
def test_a_users_file_is_not_overwritten(unbuilt_stack, name):
    folder = unbuilt_stack.folder / FAMILY
    write(folder, {name: "mine"})
    result = unbuilt_stack.run("render", "--arch", "amd64")
    assert result.exit_code == 2 and str(folder / name) in result.stderr
    assert [path.read_text() for path in folder.rglob("*") if path.is_file()] == ["mine"]


def test_an_older_gpubakes_copies_go_if_the_project_has_the_same_bytes(own):
    folder = own.folder / FAMILY
    (folder / ".gpubake.sha256").unlink()
    with (folder / "Dockerfile").open("a") as stream:
        stream.write("RUN --mount=source=steps/1,target=/dev/gpubake/input true\n")
    shutil.copytree(own.folder / "app", folder / "steps/1")
    write(folder, {"steps/1/main.py": "edited here", "amd64/lock.toml": "older"})
    result = own.run("render", "--all")
    assert result.exit_code == 0 and "steps/1 is not used by the build" in result.stderr
    assert [each.name for each in (folder / "steps/1").iterdir()] == ["main.py"]
    assert own.run("render", "--all", "--check").exit_code == 0


def test_two_renders_at_once_leave_one_whole_folder(unbuilt_stack):
    command = [
        sys.executable,
        "-m",
        "builder",
        "-C",
        unbuilt_stack.folder,
        "render",
        "--gpu",
        "none",
        "--arch",
    ]
    runs = [subprocess.Popen([*command, arch]) for arch in ("amd64", "arm64")]
    assert [run.wait() for run in runs] == [0, 0]
    assert "linux/amd64,linux/arm64" in (unbuilt_stack.folder / FAMILY / "Dockerfile").read_text()
    assert unbuilt_stack.run("render", "--arch", "amd64", "--check").exit_code == 0


def test_rendering_one_architecture_leaves_no_other_stale(unbuilt_stack):
    stack, folder = unbuilt_stack, unbuilt_stack.folder / FAMILY
    stack.run("render", "--all")
    stack.index.add("added", "1.0")
    requires = [*map(str, stack.project.spec.stack.requires), "added"]
    stack.set("stack.toml", "stack", "requires", requires)
    stack.run("lock", "--arch", "amd64")
    assert "arm64.toml is stale" in stack.run("render", "--arch", "amd64", "--check").stderr
    assert stack.run("render", "--arch", "amd64").exit_code == 0
    assert "added==1.0" in (folder / "arm64/libraries.txt").read_text()

    stack.write(
        "more.toml",
        '[[rules]]\nid = "no"\nreason = "a test"\nforbid = "torch>0"\nwhen = { arch = "arm64" }\n',
    )
    result = stack.run("render", "--arch", "amd64")
    assert result.exit_code == 0 and "leaves out arm64" in result.stderr
    assert not (folder / "arm64").exists()
