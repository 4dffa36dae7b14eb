"""For the same file and target, the lock has the packages that uv would install."""

import json
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from builder.spec.environment import marker_values
from builder.spec.fields import MACHINES
from tests.helpers.cli import gpubake
from tests.helpers.index import LocalIndex
from tests.helpers.project import AMD64, ARM64, linking
from tests.helpers.subjects import write_folder
from tests.helpers.trees import Tree, make_sdist, pyproject

slow = pytest.mark.slow
X86, ARM = "platform_machine == 'x86_64'", "platform_machine == 'aarch64'"


class Case:
    def __init__(self, folder, index):
        self.folder, self.index, self.made = folder, index, 0

    def write(self, dependencies, more="", files=None):
        head = '[project]\nname = "service"\nversion = "1"\nrequires-python = ">=3.11"\n'
        text = f"{head}dependencies = {json.dumps(dependencies)}\n{more}"
        write_folder(self.folder, {"pyproject.toml": text, **(files or {})})

    def uv(self, *arguments):
        env = {
            "UV_DEFAULT_INDEX": self.index.url,
            "UV_PYTHON": sys.executable,
            "HOME": str(self.folder.parent),
        }
        command = [find_uv_bin(), "--quiet", *arguments]
        return subprocess.check_output(
            command, env=env | {"PATH": "/usr/bin:/bin"}, cwd=self.folder, text=True
        )

    def by_uv(self, arch, *options):
        """Each package that uv would install, with its version unless that is from a URL or path."""
        exported = tomllib.loads(self.uv("export", "--no-dev", "--format", "pylock.toml", *options))
        values = marker_values(MACHINES[arch], "3.11")
        return {
            each["name"]: each.get("version") if "index" in each else None
            for each in exported.get("packages", ())
            if "marker" not in each or Requirement(f"a; {each['marker']}").marker.evaluate(values)
        }

    def adopt(self, name, *options):
        self.made += 1
        self.project = self.folder.parent / f"adopted-{self.made}"
        result = gpubake("init", self.project, "--from", self.folder / name, *options)
        assert result.exit_code == 0, result.output
        return result.stdout

    def lock(self, arch="amd64"):
        result = gpubake("-C", self.project, "lock", "--json", "--arch", arch, "--gpu", "none")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def versions(self, arch="amd64"):
        packages = self.lock(arch)["packages"]
        return {each["name"]: None if each["url"] else each["version"] for each in packages}

    def assert_same(self, *options, names=("pyproject.toml", "uv.lock"), arches=tuple(MACHINES)):
        wanted = {arch: self.by_uv(arch, *options) for arch in arches}
        for name in names:
            if name not in ("pyproject.toml", "uv.lock"):
                self.uv("export", "--no-dev", "--output-file", name, *options)
            self.adopt(name, *(options if name in ("pyproject.toml", "uv.lock") else ()))
            assert {arch: self.versions(arch) for arch in arches} == wanted, name
        return wanted["amd64"]


@pytest.fixture
def case(index, tmp_path, monkeypatch):
    for name in ("pytorch", "sglang", "flashinfer"):
        monkeypatch.setenv(f"GPUBAKE_INDEX_{name.upper()}", index.url)
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    index.add("app", "1", requires=["lib[a]<2", "win; sys_platform == 'win32'", "opt; extra == 'x'"])
    index.add("other", "1", requires=["lib"])
    for version in "123":
        index.add("lib", version, requires=["a; extra == 'a'", "b; extra == 'b'"])
    for name in ("a", "b", "win", "opt", "new", "backend", "uv"):
        index.add(name, "1")
    return Case(tmp_path / "theirs", index)


@pytest.mark.parametrize(
    "settings",
    [
        'override-dependencies = ["lib[b]==2", "win", "opt"]',
        pytest.param('override-dependencies = ["lib>1", "lib<3", "new; os_name == \'nt\'"]', marks=slow),
        pytest.param(f'override-dependencies = ["lib==2; {X86}", "other; {ARM}"]', marks=slow),
        pytest.param(f'override-dependencies = ["lib==2; {X86}", "lib[b]==3; {ARM}"]', marks=slow),
        pytest.param(
            'override-dependencies = ["lib>=2", { package = { name = "app", version = "1" }, '
            'dependencies = ["lib==2", "b"] }]',
            marks=slow,
        ),
        pytest.param(
            'exclude-dependencies = ["new", { package = { name = "app" }, dependencies = ["lib"] }]',
            marks=slow,
        ),
        pytest.param(
            'dependency-metadata = [{ name = "app", version = "1", requires-dist = ["b"] }]', marks=slow
        ),
        pytest.param(f'constraint-dependencies = ["lib[b]<2; {ARM}", "absent==1"]', marks=slow),
    ],
)
def test_overrides_in_every_form(case, settings):
    case.write(["app", "other", "new"], f"[tool.uv]\n{settings}")
    case.assert_same()


CONFLICTS = f"""
[project.optional-dependencies]
old = ["lib==1", "service[both]"]
recent = ["lib[b]==3; {X86}", "lib==2; {ARM}"]
both = ["new"]
[dependency-groups]
dev = ["win"]
always = ["opt"]
tools = [{{ include-group = "dev" }}, "a"]
[tool.uv]
default-groups = ["dev", "always"]
conflicts = [[{{ extra = "old" }}, {{ extra = "recent" }}]]
"""


@pytest.mark.parametrize(
    "options",
    [
        ("--extra", "recent"),
        pytest.param((), marks=slow),
        pytest.param(("--extra", "Old", "--group", "tools"), marks=slow),
    ],
)
def test_conflicting_extras_and_groups(case, options):
    case.write(["other"], CONFLICTS)
    assert "opt" in case.assert_same(*options)


@pytest.mark.parametrize("name", ["pyproject.toml", "uv.lock"])
def test_extras_that_conflict_or_do_not_exist_are_refused(case, name):
    case.write(["other"], CONFLICTS)
    case.uv("lock")
    for options, said in (
        (["--extra", "old", "--extra", "recent"], "the extra old and the extra recent conflict"),
        (["--group", "tool"], "has no group tool; did you mean tools?"),
    ):
        result = gpubake("init", case.folder / "new", "--from", case.folder / name, *options)
        assert (result.exit_code, said in result.stderr) == (2, True)


@slow
@pytest.mark.parametrize("strategy", ["first-index", "unsafe-first-match", "unsafe-best-match"])
def test_an_extra_index_is_combined_with_the_main_one_by_its_strategy(case, tmp_path, strategy):
    with LocalIndex(tmp_path / "second") as second:
        second.add("lib", "2")
        second.add("ours", "1")
        case.write(
            ["other", "ours"],
            f'[tool.uv]\nindex-strategy = "{strategy}"\nindex = [{{ url = "{second.url}" }}]',
        )
        assert case.assert_same(arches=["amd64"])["lib"] == ("3" if "best" in strategy else "2")


def add_torch(index, version, runtime, arches=(AMD64, ARM64)):
    major = int(runtime.partition(".")[0])
    name = "nvidia-cuda-runtime" + "-cu12" * (major == 12)
    for tag in arches:
        index.add(name, runtime, files={f"nvidia/lib/libcudart.so.{major}": b"\x7fELF"}, tag=tag)
        index.add(
            "torch", version, files=linking(major, "torch/_C.so"), requires=[f"{name}=={runtime}"], tag=tag
        )


@slow
def test_each_architecture_gets_its_own_cuda_and_index(case, index, tmp_path):
    with LocalIndex(tmp_path / "twelve") as twelve, LocalIndex(tmp_path / "thirteen") as thirteen:
        add_torch(twelve, "2.10.0+cu128", "12.8.90", [AMD64])
        add_torch(thirteen, "2.10.0+cu130", "13.0.96", [ARM64])
        for wheel in [*twelve.folder.glob("nvidia*"), *thirteen.folder.glob("nvidia*")]:
            wheel.rename(index.folder / wheel.name)
        case.write(
            ["torch; sys_platform == 'linux'"],
            f'[tool.uv]\nenvironments = ["{X86}", "{ARM}"]\n'
            f'sources.torch = [{{ index = "a", marker = "{X86}" }}, {{ index = "b", marker = "{ARM}" }}]\n'
            f'index = [{{ name = "a", url = "{twelve.url}", explicit = true }}, '
            f'{{ name = "b", url = "{thirteen.url}", explicit = true }}]',
        )
        case.assert_same(names=["pyproject.toml", "uv.lock", "pylock.toml"])
        assert [case.lock(arch)["target"]["cuda"] for arch in MACHINES] == ["12.8", "13.0"]
        assert "one-cuda-major" not in (case.project / "constraints/own.toml").read_text()


def test_an_open_requirement_gets_the_cuda_of_what_uv_would_take(case, index):
    add_torch(index, "2.8.0", "12.8.90")
    add_torch(index, "2.11.0", "13.0.96")
    index.add("trainer", "1", requires=["torch<2.9"])
    case.write(["trainer"])
    assert case.assert_same(arches=["amd64"])["torch"] == "2.8.0"
    case.adopt("pyproject.toml")
    refused = gpubake("-C", case.project, "lock", "--arch", "amd64", "--cuda", "13.0")
    assert "ways out: pass --cuda 12.8, on which" in refused.stderr


def test_wheels_for_two_cudas_get_the_one_that_all_have_a_build_for(case, index):
    add_torch(index, "2.8.0", "12.8.90")
    add_torch(index, "2.11.0", "13.0.96")
    index.add("kernels", "1", files=linking(12), tag=AMD64)
    write_folder(case.folder, {"requirements.txt": "torch\nkernels"})
    assert "CUDA 12.8" in case.adopt("requirements.txt")
    said = gpubake("-C", case.project, "lock", "--arch", "amd64").stderr
    assert "torch 2.8.0 is taken, and not 2.11.0" in said


def test_a_rule_that_makes_a_difference_is_named(case, index):
    add_torch(index, "2.8.0", "12.8.90")
    needs = ["nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cudnn-cu12==9.10.2.21"]
    index.add("torch", "2.9.1", files=linking(12), requires=needs, tag=AMD64)
    for version in ("9.10.2.21", "9.16.0.29"):
        index.add("nvidia-cudnn-cu12", version)
    write_folder(case.folder, {"requirements.txt": "torch==2.9.1"})
    case.adopt("requirements.txt")
    said = gpubake("-C", case.project, "lock", "--arch", "amd64").stdout
    assert "Rule torch-2.9-cudnn replaces a requirement, and gives nvidia-cudnn-cu12 9.16.0.29" in said


def test_a_known_stack_is_extended_at_the_release_that_uv_would_take(case, index):
    add_torch(index, "2.11.0", "13.0.96")
    for version, lib in (("0.20.0", "lib<3"), ("0.21.0", "lib==3")):
        index.add("vllm", version, files=linking(13), requires=["torch", lib], tag=AMD64)
    write_folder(case.folder, {"requirements.txt": "vllm\nlib<3"})
    case.adopt("requirements.txt")
    own = tomllib.loads((case.project / "constraints/own.toml").read_text())
    assert (own["extends"], own["stack"]["release"]) == ("gpubake:vllm", "0.20.0")


@slow
def test_sdists_commits_urls_paths_and_the_project_itself(case, index, tmp_path):
    make_sdist(index.folder, "other", "2", requires=["b"])
    wheel = index.add("linked", "1", requires=["opt"])
    inner = '[tool.uv.sources]\ninner = { path = "../inner" }\n'
    repository = Tree(
        tmp_path / "repository",
        {
            "python/pyproject.toml": pyproject("fromgit", "3", ["inner", "a"], more=inner),
            "inner/pyproject.toml": pyproject("inner", "1", ["win"]),
        },
    )
    repository.commit(tag="v3")
    case.write(
        ["other", "fromgit", "member", f"linked @ {index.url.replace('simple', 'files')}{wheel.name}"],
        '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'
        '[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\nmember = { workspace = true }\n'
        f'fromgit = {{ git = "{repository.root.as_uri()}", tag = "v3", subdirectory = "python" }}',
        {"libs/member/pyproject.toml": pyproject("member", "1", ["new"])},
    )
    found = case.assert_same(
        names=["pyproject.toml", "uv.lock", "pylock.toml", "requirements.txt"], arches=["amd64"]
    )
    assert found.keys() == {
        "service",
        "other",
        "b",
        "fromgit",
        "inner",
        "win",
        "a",
        "member",
        "new",
        "linked",
        "opt",
    }
