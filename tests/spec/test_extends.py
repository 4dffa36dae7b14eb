import json
import shutil
from pathlib import Path

import pytest

from builder.errors import BadInput
from builder.spec import load
from builder.spec.init import standalone_files
from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.project import PaperProject
from tests.helpers.subjects import write_folder

SGLANG = 'extends = "gpubake:sglang"\n'
STACK = "gpubake:sglang/stacks/sglang"
LOCK = "constraints/locks/v1-cu130-amd64.toml"


def spec_of(root, text):
    write_folder(root, {"constraints/own.toml": text})
    return Project(root).spec


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("empty")).spec


def test_lists_add_tables_merge_and_scalars_replace(tmp_path, shipped):
    text = """
        stack = { release = "0.5.21", requires = "extra" }
        image = { packages = ["jq", "git"], cache_mount = "/cache", env.A = "b" }
        components.torch.imports = "torch.cuda"
        gpus.gb200.sm = 101
        smoke.serve.command = ["serve"]
    """
    spec = spec_of(tmp_path, SGLANG + text)
    assert (spec.stack.release, spec.stack.requires) == ("0.5.21", (*shipped.stack.requires, "extra"))
    assert spec.image.packages == (*shipped.image.packages, "jq")
    assert (spec.image.cache_mount, spec.image.env) == ("/cache", shipped.image.env | {"A": "b"})
    assert spec.components["torch"].imports == ("torch", "torch.cuda")
    assert (spec.gpus["gb200"].sm, spec.gpus["gb200"].default_for) == (101, "arm64")
    assert spec.smoke.serve.command == ("serve",)
    assert (spec.rules, spec.releases) == (shipped.rules, shipped.releases)


@pytest.mark.parametrize("rule", ["gb200-mooncake", "deep-ep-nccl"])
def test_a_rule_replaces_the_inherited_one_with_its_id(tmp_path, shipped, rule):
    spec = spec_of(tmp_path, SGLANG + f'[[rules]]\nid = "{rule}"\nreason = "mine"\npin = "a==1"')
    assert (spec.rule(rule).pin, spec.rule(rule).when.gpu) == (("a==1",), ())
    assert (len(spec.rules), spec.where(spec.rule(rule))) == (len(shipped.rules), "constraints/own.toml:2")


def test_removing(tmp_path, shipped, caplog):
    text = """[remove]
        rules = ["gb200-mooncake", "deep-ep-nccl"]
        releases = "0.5.7"
        features = ["upstream", "nixl"]
        stack.requires = "sglang"
        image = { packages = ["git", "crul"], env = "HOME", layers = "serving", links = true }
    """
    spec = spec_of(tmp_path, SGLANG + 'stack.requires = "sglang[all]=={release}"\n' + text)
    assert {r.id for r in shipped.rules} - {r.id for r in spec.rules} == {"gb200-mooncake", "deep-ep-nccl"}
    assert shipped.releases.keys() - spec.releases.keys() == {"0.5.7"}
    assert shipped.features.keys() - spec.features.keys() == {"upstream", "nixl"}
    assert spec.stack.requires == (*shipped.stack.requires[1:], "sglang[all]=={release}")
    assert set(shipped.image.packages) - set(spec.image.packages) == {"git"}
    assert ("HOME" in spec.image.env, spec.image.links) == (False, {})
    assert len(spec.image.layers) == len(shipped.image.layers) - 1
    assert (
        "own.toml:8: remove.image.packages names crul, which is not inherited; did you mean curl?"
        in caplog.text
    )

    write_folder(tmp_path / "flat/constraints", standalone_files(spec))
    flat = Project(tmp_path / "flat").spec
    assert (flat.parents, flat.image, flat.smoke, flat.stack) == ((), spec.image, spec.smoke, spec.stack)
    assert flat.rules == tuple(rule for rule in spec.rules if rule.when.feature != "nixl")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('extends = "gpubake:sglnag"', "own.toml:1: gpubake has no parent gpubake:sglnag; did you mean"),
        ('extends = "../nowhere"', "nowhere is not a folder"),
        ('extends = "empty"', "empty holds no constraints"),
        ('extends = "."', "extends forms a cycle"),
        ('extends = "loop"', "loop/constraints/a.toml:1 extends .."),
        ('extends = ["gpubake:cuda"]', "extends must be one text"),
        ('extends = "gpubake:cuda"', "has a [stack] table"),
        ('extends = "gpubake:cuda"\nstack.name = "a"', "own.toml:2: stack.release is missing"),
        (SGLANG + '[image]\npackages = [\n"a",\n3]', "own.toml:5: image.packages is a number"),
        (
            SGLANG + '[image]\npakages = ["a"]',
            "own.toml:3: unknown key image.pakages; did you mean packages?",
        ),
        (SGLANG + '[image]\nextends = "a"', "own.toml:3: unknown key image.extends"),
        (SGLANG + '[stack]\nbase = "debian1"', "own.toml:3: unknown base debian1"),
        (SGLANG + "image = 1", "own.toml:2: image"),
        (SGLANG + "rules = 1", "own.toml:2: rules"),
        (SGLANG + "releases = 1", "own.toml:2: unknown key releases"),
        (SGLANG + "remove = 1", "own.toml:2: remove"),
        (SGLANG + "remove.rules = false", "own.toml:2: remove.rules must be true, a name or a list"),
        ('remove.rules = "a"', "no file has `extends`"),
    ],
)
def test_a_mistake_names_its_place(tmp_path, text, expected):
    write_folder(tmp_path, {"loop/constraints/a.toml": 'extends = ".."', "empty/README": ""})
    with pytest.raises(BadInput) as raised:
        spec_of(tmp_path, text)
    assert expected in str(raised.value)


def test_gpubake_cuda_has_no_stack(tmp_path, shipped, caplog):
    spec = spec_of(
        tmp_path, 'extends = "gpubake:cuda"\nstack = { name = "a", release = "1", requires = "a" }'
    )
    assert (spec.gpus, spec.cuda, spec.bases) == (shipped.gpus, shipped.cuda, shipped.bases)
    assert (spec.stack.requires, spec.releases, spec.smoke.serve, caplog.text) == (("a",), {}, None, "")
    assert spec.where(spec.rule("one-cuda-major")).startswith("gpubake:cuda/cuda/rules.toml:")
    assert [rule.id for rule in spec.rules if rule.when.release] == []
    installed = (spec.components, spec.features, spec.indexes, spec.image.venv, spec.smoke.kernels)
    assert "sglang" not in repr(installed).lower()


@pytest.mark.parametrize("parent", ["../team", "../team/constraints"])
def test_a_folder_parent_keeps_its_relative_paths(tmp_path, parent):
    spec_of(
        tmp_path / "team",
        SGLANG + 'image.packages = ["jq"]\nindexes.ours = { url = "wheels", packages = "a" }',
    )
    spec = spec_of(tmp_path / "mine", f'extends = "{parent}"\nimage.packages = ["bc"]')
    assert spec.index_url("ours") == str(tmp_path / "team/wheels")
    places = [spec.place("image", "packages", len(spec.image.packages) - back) for back in (2, 1)]
    assert [(str(place), place.project) for place in places] == [
        ("../team/constraints/own.toml:2", tmp_path / "team"),
        ("constraints/own.toml:2", tmp_path / "mine"),
    ]


def test_init_is_short_and_its_first_lock_needs_no_index(tmp_path, index):
    assert gpubake("-C", tmp_path, "init").exit_code == 0
    assert [path.name for path in tmp_path.rglob("*.toml")] == ["own.toml"]
    assert "is the parent's" in gpubake("-C", tmp_path, "lock", "--arch", "arm64", "--check").stderr
    result = json.loads(gpubake("-C", tmp_path, "lock", "--arch", "arm64", "--json").stdout)
    assert (Path(result["path"]).parent, result["warnings"]) == (tmp_path / "constraints/locks", [])
    assert gpubake("-C", tmp_path, "render", "--arch", "arm64").exit_code == 0
    assert gpubake("-C", tmp_path, "render", "--arch", "arm64", "--check").stderr == ""
    assert index.requests == []


@pytest.fixture
def child(project, index, tmp_path, monkeypatch):
    """A locked project whose gpubake:sglang is `project`, so that editing that one is an upgrade."""
    (tmp_path / "packaged/stacks").mkdir(parents=True)
    (tmp_path / "packaged/stacks/sglang").symlink_to(project.root / "constraints")
    monkeypatch.setattr(load, "packaged_constraints", lambda: tmp_path / "packaged")
    index.add("app", "1", requires=["lib"])
    for name, version in (("lib", "1"), ("lib", "2"), ("extra", "1"), ("uv", "1")):
        index.add(name, version)
    project.rule("range", 'pin = "lib<3"')
    child = PaperProject(tmp_path / "child")
    shutil.rmtree(child.root)
    child.write("own.toml", SGLANG + 'stack.requires = "extra"\n')
    child.lock()
    return child


def test_an_upgrade_moves_no_lock_until_lock_is_run(project, child):
    before = (child.root / LOCK).read_bytes()
    project.rule("range", 'pin = "lib<2"')
    project.rule("later", 'forbid = "other"')
    child.write("more.toml", 'image.packages = ["jq"]')
    rendered = child.run("render")
    assert (rendered.exit_code, "stays as it is" in rendered.stderr) == (0, True)
    assert (child.root / LOCK).read_bytes() == before
    stale = child.refusal("--check")
    assert f"the inherited rule range ({STACK}/range.toml:1) has changed" in stale
    assert f"the inherited rule later ({STACK}/later.toml:1) is new" in stale
    assert (child.versions()["lib"], child.run("lock", "--check").exit_code) == ("1", 0)
    project.write("later.toml", "")
    assert "the inherited rule later is gone" in child.refusal("--check")


def test_an_upgrade_that_only_rewords_a_rule_changes_nothing(project, child):
    project.rule("range", 'pin = "lib<3"', 'until = "later"')
    assert child.lock()["changed"] is False


@pytest.mark.parametrize(
    "edit",
    [
        'remove.rules = "range"',
        'rules = [{ id = "range", reason = "mine", pin = "lib<2" }]',
        'rules = [{ id = "mine", reason = "mine", pin = "lib<2" }]',
    ],
)
def test_the_users_own_edit_is_followed_at_once(child, edit):
    child.write("more.toml", edit)
    assert child.run("lock", "--check").exit_code == 1
    assert "stays as it is" not in child.run("render").stderr
    assert child.run("lock", "--check").exit_code == 0


def test_an_edit_to_a_folder_parent_is_named_and_followed(project, child):
    child.write("own.toml", 'extends = "../project"')
    child.lock()
    project.rule("range", 'pin = "lib<2"')
    assert "rule range (../project/constraints/range.toml:1) has changed" in child.refusal("--check")
    assert child.run("render").exit_code == 0
    assert child.versions("--check")["lib"] == "1"


def test_why_names_the_file_of_a_setting(child):
    assert "the stack requires extra (constraints/own.toml:2)" in child.run("why", "extra").stdout
    assert f"the stack requires app ({STACK}/stack.toml:6)" in child.run("why", "lib").stdout
    assert json.loads(child.run("why", "stack.requires", "--json").stdout)["settings"] == [
        {"key": "stack.requires", "value": "app", "where": f"{STACK}/stack.toml:6"},
        {"key": "stack.requires", "value": "extra", "where": "constraints/own.toml:2"},
    ]
    child.write("more.toml", 'image.packages = ["jq"]')
    assert "a Debian package, under image.packages (constraints/more.toml:1)" in child.run("why", "jq").stderr
