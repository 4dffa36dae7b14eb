import json

import pytest

from tests.helpers.index import LocalIndex
from tests.helpers.project import AMD64, ARM64, linking


@pytest.fixture
def app(project, index):
    index.add("app", "1", requires=["lib>=1"])
    for version in "123":
        index.add("lib", version)
    return project


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ('pin = "lib<3"', {"lib": "2"}),
        ('forbid = ["lib==3", "lib==2"]', {"lib": "1"}),
        ('override = { of = "app", with = "lib==1" }', {"lib": "1"}),
        ('override = { of = "app>1", with = "lib==1" }', {"lib": "3"}),
        ('drop = { of = "app", dependency = "Lib" }', {}),
        ('replace = { name = "lib", with = "fork" }', {"fork": "1.5"}),
        ('together = ["app", "lib", "absent"]', {"lib": "1"}),
        ('pair = [{ of = "app==1", with = "lib<3" }, { of = "app", with = "absent<3" }]', {"lib": "2"}),
        ('pair = { of = "app>1", with = "lib<3" }', {"lib": "3"}),
        ('pair = { of = "lib>=2", with = "app>1" }', {"lib": "1"}),
    ],
)
def test_each_action(app, index, action, expected):
    index.add("fork", "1.5")
    app.rule("one", action)
    assert app.versions() == {"app": "1", **expected}


@pytest.mark.parametrize(
    ("scope", "applies"),
    [
        ('release = "1"', True),
        ('release = ">1"', False),
        ('arch = "amd64"', True),
        ('arch = "arm64"', False),
        ('cuda = "==13.*"', True),
        ('cuda = "12.8"', False),
        ('gpu = "gb200"', False),
        ('python = "<3.12"', True),
        ('python = ">=3.12"', False),
        ('arch = "amd64", cuda = "12.8"', False),
    ],
)
def test_scopes(app, scope, applies):
    app.rule("one", f"when = {{ {scope} }}", 'pin = "lib==1"')
    assert app.versions()["lib"] == ("1" if applies else "3")


def test_a_releases_version_yields_to_a_pin_or_a_requirement(app):
    app.write("releases/1.toml", 'versions = ["lib==2"]\n')
    assert app.versions()["lib"] == "2"
    assert app.versions("--require", "lib==3")["lib"] == "3"
    assert app.versions("--release", "7")["lib"] == "3"
    app.rule("one", 'pin = "lib==1"')
    assert app.versions()["lib"] == "1"


def test_a_rule_that_matches_nothing_is_reported(app):
    app.rule("used", 'pin = "lib<3"')
    app.rule("typo", 'pin = "libb<3"')
    app.rule("guard", 'forbid = "absent"', "optional = true")
    app.rule("elsewhere", 'when = { arch = "arm64" }', 'pin = "other<3"')
    app.rule("nowhere", 'when = { arch = "amd64", gpu = "gb200" }', 'pin = "lib<3"')
    assert [warning.split()[1] for warning in app.lock()["warnings"]] == ["nowhere", "typo"]


def test_a_feature_adds_packages_and_a_suffix(app, index):
    index.add("router", "1")
    app.declare(more='[features.router]\ndescription = "r"\nrequires = "router"\n')
    assert "router" not in app.versions()
    assert "router" in app.versions("--with", "router")
    assert (app.root / "constraints/locks/v1-cu130-router-amd64.toml").is_file()


def test_a_conflict_shows_the_shortest_chain_to_each_side(project, index):
    index.add("app", "1", requires=["far", "left", "right", "innocent"])
    index.add("far", "1", requires=["left"])
    index.add("innocent", "1", requires=["lib"])
    index.add("left", "1", requires=["lib<2"])
    index.add("right", "1", requires=["lib>=2"])
    index.add("lib", "1")
    index.add("lib", "2")
    assert project.refusal().partition("  to go on")[0].splitlines()[1:] == [
        "error: no lib fits app 1 / amd64 / CUDA 13.0",
        "  the stack requires app",
        "  app 1 requires left",
        "  left 1 requires lib<2",
        "  app 1 requires right",
        "  right 1 requires lib>=2",
    ]
    assert not (project.root / "constraints/locks").exists()


def test_packages_that_cannot_move_together_name_the_rule(app):
    app.rule("pair", 'together = ["app", "lib"]')
    message = app.refusal("--require", "lib==2")
    assert "rule pair (constraints/pair.toml:1): reason of pair" in message
    assert "--without-rule pair" in message


def test_why_gives_the_chain_and_the_rules(app, index):
    app.rule("one", 'pin = "lib<3"', 'source = "https://example.org/1"')
    assert app.run("why", "LIB").stdout.splitlines() == [
        "lib 2, from pypi",
        "  the stack requires app (constraints/stack.toml:6)",
        "  app 1 requires lib>=1",
        "  rule one (constraints/one.toml:1): reason of one",
        "    see https://example.org/1",
    ]
    assert json.loads(app.run("why", "lib", "--json").stdout)["packages"][0]["rules"][0]["id"] == "one"
    missing = app.run("why", "lob")
    assert (missing.exit_code, "did you mean lib?" in missing.stderr) == (2, True)


def test_a_build_rule_that_lists_the_requirements_spares_reading_the_sdist(project, index):
    index.add("app", "1", requires=["ext"])
    (index.folder / "ext-1.tar.gz").write_bytes(b"source")
    index.add("lib", "1")
    index.add("backend", "1")
    assert "ext-1.tar.gz cannot be unpacked" in project.refusal()
    project.rule("ext", 'build = { package = "ext", requires = "lib", build-requires = ["backend", "lib"] }')
    lock = project.lock()
    assert [p["filename"] for p in lock["packages"]][1:] == ["ext-1.tar.gz", "lib-1-py3-none-any.whl"]
    assert [p["name"] for p in lock["build_packages"]] == ["backend"]


def test_a_git_build_takes_the_public_wheels_place(app, index):
    index.add("setuptools", "1")
    place = f'git = "https://localhost/lib", commit = "{"a" * 40}"'
    app.rule("git", f'build = {{ package = "lib==2", {place}, requires = [] }}')
    lib = app.lock()["packages"][1]
    assert (lib["version"], lib["index"], lib["source"]["commit"]) == ("2", "git", "a" * 40)


def test_a_supplied_wheel_is_installed_or_the_lock_fails(project, index, tmp_path):
    index.add("app", "1", requires=["kernel==1"])
    index.add("kernel", "1", files=linking(13), tag=AMD64)
    mine = LocalIndex(tmp_path / "mine")
    wrong_cuda = mine.add("kernel", "1+cu128", files=linking(12), tag=AMD64)
    assert "needs libcudart.so.12" in project.refusal("--wheel", wrong_cuda)
    assert "no wheel of it for x86_64" in project.refusal("--wheel", mine.add("kernel", "1", tag=ARM64))
    assert "--wheel has kernel 2" in project.refusal("--wheel", mine.add("kernel", "2", tag=AMD64))

    mine.add("kernel", "1+cu130", files=linking(13), tag=AMD64)
    lock = project.lock("--wheel", mine.folder)
    assert (lock["packages"][1]["version"], lock["packages"][1]["index"]) == ("1+cu130", "supplied")
    assert "/build/locks/" in lock["path"]
    assert project.lock()["packages"][1]["index"] == "pypi"


def test_a_supplied_wheel_of_the_stack_itself_may_have_any_version(app, tmp_path):
    app.declare(["app=={release}"])
    nightly = LocalIndex(tmp_path / "mine").add("app", "2.dev5+gabc")
    assert app.versions("--wheel", nightly) == {"app": "2.dev5+gabc"}


@pytest.mark.parametrize(
    ("name", "cause"), [("x.whl", "not named as"), ("x-1-py3-none-any.whl", "not a valid")]
)
def test_a_broken_supplied_wheel_is_bad_input(app, tmp_path, name, cause):
    (tmp_path / name).write_text("not a zip")
    assert cause in app.refusal("--wheel", tmp_path / name, status=2)


def test_an_environment_as_found_keeps_its_faults(project, index):
    index.add(
        "app", "1", requires=["lib>=2", "unlisted", "gone"], files=linking(12) | {"x.py": "a"}, tag=AMD64
    )
    index.add("lib", "1", files={"x.py": "b"})
    index.add("lib", "2")
    index.add("unlisted", "1")
    index.details[index.add("unlisted", "2").name] = {"upload-time": "2030-01-01T00:00:00Z"}
    project.rule("known-bad", 'forbid = "lib==1"')
    project.declare(["app==1", "lib==1"], "[stack.as-found]\nas-of = 2025-01-01T00:00:00Z\n")
    assert project.versions() == {"app": "1", "lib": "1", "unlisted": "1"}
    project.declare(["app==1", "lib==1"], "[stack.as-found]\ncomplete = true\n")
    assert project.versions() == {"app": "1", "lib": "1"}


def test_a_pair_that_is_asked_for_is_refused_with_its_rule(app):
    app.rule("bad-pair", 'pair = { of = "app==1", with = "lib<3" }')
    refusal = app.refusal("--require", "lib==3")
    assert "app 1 makes the lib for app==1 <3" in refusal
    assert "--without-rule bad-pair" in refusal
