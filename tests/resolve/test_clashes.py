import re
import tomllib

import pytest
import tomlkit

from builder.spec.project import packaged_constraints
from tests.helpers.project import AMD64, linking


def test_a_path_clash_needs_a_winner(project, index):
    index.add("app", "1", requires=["lib"], files={"ns/same.py": "1", "ns/fought.py": "app"})
    index.add("lib", "1", files={"ns/same.py": "1", "lib-1.data/purelib/ns/fought.py": "lib"})
    assert "app and lib own ns/fought.py with different bytes" in project.refusal()
    project.rule("fight", 'winner = { package = "lib", paths = "ns/*" }')
    assert project.lock()["clashes"] == [
        {"winner": "lib", "losers": ["app"], "paths": ["ns/fought.py"], "rule": "fight"}
    ]


def adopt_proposals(project, refusal):
    rules = re.findall(r"^ +\[\[rules]]\n(?: +\w+ = .*\n)+", refusal, re.M)
    project.write("proposed.toml", "".join(rules))


@pytest.mark.parametrize(
    ("other", "wheel", "cuda", "winner", "evidence"),
    [
        ("lib-cu13", {}, "13.0", "lib-cu13", "lib-cu13 is the build for CUDA 13"),
        ("lib-cu13", {"requires": ["lib"]}, "12.8", "lib", "lib alone is not for another CUDA"),
        ("more", {"files": linking(13), "tag": AMD64}, "13.0", "more", "more is the build for CUDA 13"),
        ("more", {"requires": ["Lib==1"]}, "13.0", "more", "more requires the rest"),
        ("more", {"requires": ["lib; extra == 'x'"]}, "13.0", "lib", "nothing shows which copy is right"),
    ],
)
def test_the_proposed_rule_settles_the_whole_clash(project, index, other, wheel, cuda, winner, evidence):
    paths = ["ns/a/one.py", "ns/b/two.py", "ns.py", 'odd/[x]"é.py']
    index.add("app", "1", requires=["lib", other])
    for name, more in (("lib", {}), (other, wheel)):
        scripts = [f"{name.replace('-', '_')}-1.data/scripts/{script}" for script in ("up", "down")]
        files = dict.fromkeys([*paths, *scripts], name) | more.get("files", {})
        index.add(name, "1", **more | {"files": files})
    refusal = project.refusal("--cuda", cuda)
    assert evidence in refusal
    assert '["../../../bin/*", "ns.py", "ns/*", ' in refusal
    adopt_proposals(project, refusal)
    (clash,) = project.lock("--cuda", cuda)["clashes"]
    assert (clash["winner"], len(clash["paths"])) == (winner, 6)


def test_each_clash_gets_a_proposal(project, index):
    index.add("app", "1", requires=["lib", "more"], files={"one.py": "app", "two.py": "app"})
    index.add("lib", "1", files={"one.py": "lib"})
    index.add("more", "1", files={"two.py": "more"})
    adopt_proposals(project, project.refusal())
    assert [clash["losers"] for clash in project.lock()["clashes"]] == [["lib"], ["more"]]


@pytest.mark.parametrize(("cuda", "winners"), [("13.0", ["nvidia-cutlass-dsl-libs-cu13"]), ("12.8", [])])
def test_the_shipped_rules_keep_the_cutlass_build_for_the_targets_cuda(project, index, cuda, winners):
    shipped = tomllib.loads((packaged_constraints() / "stacks/sglang/rules.toml").read_text())["rules"]
    project.write(
        "rules.toml", tomlkit.dumps({"rules": [r for r in shipped if r["id"].startswith("cutlass-")]})
    )
    project.declare(["sglang"])
    libs = ["nvidia-cutlass-dsl-libs-base", "nvidia-cutlass-dsl-libs-cu13"]
    index.add("sglang", "0.5.14", requires=[*libs, "cuda-python>=13.0"])
    for name, version in zip(libs, ("12.9", "13.0"), strict=True):
        index.add(name, "4.5.2", files={"nvidia_cutlass_dsl/lib/runtime.a": name})
        index.add("cuda-python", version)
    lock = project.lock("--release", "0.5.14", "--cuda", cuda)
    versions = {package["name"]: package["version"] for package in lock["packages"]}
    assert [clash["winner"] for clash in lock["clashes"]] == winners
    assert (libs[1] in versions, versions["cuda-python"][:2]) == (bool(winners), cuda[:2])
