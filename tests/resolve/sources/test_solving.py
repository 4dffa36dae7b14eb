"""What a tree does to the solve, and what other commands say of it."""

import json
import tomllib
from pathlib import Path

import pytest

from builder import api
from builder.spec.lock import read_lock
from tests.helpers.cli import gpubake
from tests.helpers.trees import Tree, pyproject


def test_its_own_dependencies_drive_the_solve(tree, project, index):
    index.add("more", "1")
    project.declare(["app[x]=={release}"])
    project.write("releases/1.toml", 'versions = ["lib==2"]\n')
    extras = "[project.optional-dependencies]\nx = [\"more; os_name == 'nt' or os_name == 'posix'\"]\n"
    extras += "y = [\"absent; os_name == 'posix' or os_name == 'nt'\"]\n"
    build = ["backend", "absent; os_name == 'nt'"]
    tree.write({"pyproject.toml": "\ufeff" + pyproject("App", "1", ["lib<2"], build, extras)})
    lock = project.lock("--source", tree.root)
    assert {p["name"]: p["version"] for p in lock["packages"]} == {"app": "1", "lib": "1", "more": "1"}
    assert [p["name"] for p in lock["build_packages"]] == ["backend"]
    assert not any(path.endswith("/app/") for path in map(str, index.requests))
    assert not (project.root / "constraints/locks").exists()


def test_no_wheel_replaces_it(tree, project, index):
    index.add("app", "2")
    said = project.refusal("--source", tree.root, "--require", "app>=2")
    assert "--source has app 1, and no index may replace it" in said
    tree.write({"pyproject.toml": pyproject(more='requires-python = ">=3.13"')})
    assert "it requires Python >=3.13" in project.refusal("--source", tree.root)


def test_the_release_is_the_tag_that_the_tree_descends_from(tree, project):
    project.declare(["app=={release}", "lib"])
    project.rule("old", 'when = { release = "7.1" }', 'pin = "lib==1"')
    tree.write({"pyproject.toml": pyproject(version=None)})

    def outcome(*arguments):
        lock = project.lock("--source", tree.root, *arguments)
        return lock["target"]["release"], *(package["version"] for package in lock["packages"])

    commit = tree.commit()
    assert outcome() == ("1", f"1+g{commit[:9]}", "2")
    assert outcome("--release", "7.1") == ("7.1", f"7.1+g{commit[:9]}", "1")
    tree.commit(tag="v7.1")
    commit = tree.commit(tag="gateway-v9.0")
    assert outcome() == ("7.1", f"7.1+1.g{commit[:9]}", "1")
    tree.write({"pyproject.toml": pyproject(version="8.0.dev3")})
    assert outcome()[:2] == ("8.0", "8.0.dev3")


def test_a_new_commit_keeps_the_versions_of_the_last(tree, project, index):
    assert project.versions("--source", tree.root)["lib"] == "1"
    index.add("lib", "1.5")
    tree.write({"app/new.py": ""})
    assert project.run("lock", "--check", "--source", tree.root).exit_code == 1
    assert project.versions("--source", tree.root)["lib"] == "1"
    assert project.versions("--source", tree.root, "--upgrade", "lib")["lib"] == "1.5"


@pytest.mark.parametrize(
    ("setting", "files"),
    [
        ('version = { file = "VERSION" }', {"VERSION": "4.2\r\n"}),
        ('version = { attr = "app.__version__" }', {"app/__init__.py": "raise OSError\n__version__ = '4.2'"}),
        ("", {"PKG-INFO": "Metadata-Version: 2.1\nName: app\nVersion: 4.2\n"}),
    ],
)
def test_metadata_in_other_files_is_read_without_a_build(tree, project, setting, files):
    text = '[build-system]\nrequires = ["backend"]\n[project]\nname = "app"\n'
    text += 'dynamic = ["version", "dependencies"]\n[tool.setuptools.dynamic]\n'
    text += f'dependencies = {{ file = ["needs.txt"] }}\n{setting}\n'
    tree.write({"pyproject.toml": text, "needs.txt": "# Why.\r\n\r\nlib<2  # Why.\r\n", **files})
    assert project.versions("--source", tree.root) == {"app": "4.2", "lib": "1"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[project", "pyproject.toml: Expected"),
        (pyproject(version="one"), "project.version: 'one' is not a version"),
        (pyproject(dependencies=["lib >> 1"]), "a dependency that is no requirement"),
        (pyproject(build=["a @ https://example.invalid/a.whl"]), "build-system.requires"),
    ],
)
def test_a_broken_pyproject_is_named(tree, project, text, said):
    tree.write({"pyproject.toml": text})
    assert said in project.refusal("--source", tree.root, status=2)


def test_options_that_contradict_each_other(tree, project, index, tmp_path):
    other = Tree(tmp_path / "other", {"pyproject.toml": pyproject()})
    for arguments, said in (
        (["--editable"], "--editable needs a package"),
        (["--source", tree.root, "--all"], "does not go with --all"),
        (["--source", tree.root, "--source", other.root], "gives app twice"),
        (["--source", tree.root, "--wheel", index.add("app", "3")], "both --wheel and --source"),
    ):
        assert said in project.refusal(*arguments, status=2)


def test_a_rule_shapes_the_build_of_a_tree_and_no_other_lock(tree, project, locked, index):
    index.add("setuptools-rust", "1")
    project.lock()
    project.rule(
        "no-rust",
        'caveat = "its extensions"',
        "[rules.tree-build]",
        'package = "app"\nif-requires = "setuptools-rust"\ndrop-requires = "setuptools-rust"',
        'env = { RUST = "no" }\nimage-env = { FROM = "{revision}" }',
    )
    plain = project.run("lock", "--check")
    assert (plain.exit_code, "no-rust" in plain.output, locked(tree.root)["rules"]) == (0, False, [])
    commit = tree.commit({"pyproject.toml": pyproject(build=["backend", "setuptools-rust>=1"])})
    ruled = locked(tree.root)
    assert (ruled["source"]["build_requires"], ruled["source"]["env"]) == (["backend"], {"RUST": "no"})
    assert (ruled["tree"]["rust"], ruled["tree"]["image_env"]) == (False, {"FROM": commit})
    assert "lacks: its extensions" in project.run("lock", "--source", tree.root).stdout
    assert locked(tree.root, "--without-rule", "no-rust")["tree"]["rust"]


def test_only_a_lock_with_a_tree_needs_the_newer_format(tree, project):
    plain, path = project.lock(), Path(project.lock("--source", tree.root, "--editable")["path"])
    assert [read_lock(each).format for each in (Path(plain["path"]), path)] == [1, 3]
    assert read_lock(path).text == path.read_text()


def test_other_commands_say_where_it_came_from(tree, project):
    first = tree.commit()
    before = project.lock("--source", tree.root)["path"]
    second, source = tree.commit({"app/new.py": ""}), ("--source", f"{tree.url}@main")
    after, url = project.lock(*source)["path"], tree.root.as_uri()

    def exported(form, *arguments):
        return project.run("export", "--format", form, *arguments).stdout

    assert f"app 1, from commit {second[:12]} of {url}" in project.run("why", "app", *source).stdout
    assert "app (to build it) 1 requires backend" in project.run("why", "backend", *source).stdout
    difference = json.loads(gpubake("-C", project.root, "diff", before, after, "--json").stdout)
    assert [(each["before"], each["after"]) for each in difference["packages"]] == [
        (f"1 ({first[:12]})", f"1 ({second[:12]})")
    ]
    assert f"app @ git+{url}@{second}\n" in exported("requirements", *source)
    assert tomllib.loads(exported("pylock", *source))["packages"][0]["vcs"]["commit-id"] == second
    assert "archive" in tomllib.loads(exported("pylock", "--source", tree.root))["packages"][0]
    component = json.loads(exported("cyclonedx", *source))["components"][0]
    assert {"name": "gpubake:source-commit", "value": second} in component["properties"]
    assert ("vcs_url" in component["purl"], "hashes" in component) == (True, False)


def test_the_api_takes_sources(tree, project):
    resolved = api.resolve(project.root, sources=tree.root, editable=True, arch="amd64")
    assert read_lock(resolved.path).package("app").tree.editable
    assert resolved.packages["lib"].version == "1"
