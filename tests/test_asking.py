"""A command that answers a question, or prints to standard output, writes only to the cache."""

import shlex

import pytest

from builder.cli.main import COMMANDS
from tests.helpers.cli import gpubake
from tests.helpers.registries import put_image
from tests.helpers.subjects import package, write_folder

LOCK = "constraints/locks/v1-cu130-amd64.toml"
RESOLVING = ("", "--as-of 2024-12-31", "--require extra", "--wheel wheels")
FORMATS = ("pylock", "requirements", "cyclonedx", "bake")

ASKING = {
    "why": [f"lib --arch amd64 {each}" for each in RESOLVING],
    "export": [f"--arch amd64 --format {form} {each}" for form in FORMATS for each in RESOLVING],
    "targets": [""],
    "check": ["site --static --only cudart"],
    "diagnose": ["paste.txt", "paste.txt --offline"],
    "diff": ["paste.txt site"],
    "collect": [""],
    "doctor": ["", "--offline"],
}
# These cannot answer without an engine, so their own tests hold them to this.
ASKING_AN_ENGINE = ["bisect"]
# Each with the options that turn it into a question.
WRITING = {
    "lock": ["--arch amd64 --check", "--all --check"],
    "render": ["--arch amd64 --check", *(f"--arch amd64 --stdout {each}" for each in RESOLVING)],
    "pin": [f"compose.yaml {each}" for each in ("--check", "--dry-run", "--enroot")],
    "release": ["--arch amd64 --repository {registry}/app --dry-run"],
    "audit": [],  # It needs osv-scanner, so its own tests hold it to this.
    "bump": [],  # It needs two images of a stack, so its own tests hold --dry-run to this.
    "image": [],
    "install": [],
    "reproduce": [],
    "init": [],
    "clean": [],
}


def test_every_command_is_classed_as_asking_or_writing():
    assert sorted([*ASKING, *ASKING_AN_ENGINE, *WRITING]) == sorted(COMMANDS)
    assert all(ASKING.values())


def snapshot(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


@pytest.mark.parametrize("lock", ["fresh", "stale", "missing"])
def test_asking_leaves_the_project_as_it_was(project, index, registry, tmp_path, monkeypatch, lock):
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    put_image(f"{registry.host}/plain:1")
    platforms = project.root / "constraints/platforms.toml"
    platforms.write_text(platforms.read_text().replace("localhost/", f"{registry.host}/"))
    for name, requires in (("app", ["lib"]), ("lib", []), ("extra", []), ("uv", [])):
        wheel = index.add(name, "1", requires=requires)
        if name == "extra":
            write_folder(project.root, {f"wheels/{wheel.name}": wheel.read_bytes()})
    compose = f"services:\n  app:\n    image: {registry.host}/plain:1\n"
    write_folder(project.root, {"paste.txt": "app==1\nlib==1\n", "compose.yaml": compose})
    write_folder(project.root, package("app", "1", site="site"))
    if lock != "missing":
        assert project.run("render").exit_code == 0
    index.add("lib", "2")
    if lock == "stale":
        project.declare(["app", "lib>=2"])

    before = snapshot(project.root)
    for command, questions in (ASKING | WRITING).items():
        for question in questions:
            result = gpubake(command, *shlex.split(question.format(registry=registry.host)))
            answered = (3,) if command == "doctor" else (0, 1) if "--check" in question else (0,)
            assert result.exit_code in answered, (command, question, result.stderr)
            assert snapshot(project.root) == before, f"{command} {question} changed the project"
