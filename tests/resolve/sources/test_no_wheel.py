"""Packages with no wheel are locked as source builds, with no rule."""

import json
from pathlib import Path

import pytest

from builder.build import sources
from builder.resolve.sources.metadata import Answer, Metadata
from builder.spec.lock import read_lock
from tests.helpers.project import AMD64, ARM64, PaperProject, linking
from tests.helpers.trees import Tree, make_sdist, pyproject

SETUP = "import torch\nfrom torch.utils.cpp_extension import CUDAExtension\nsetup(setup_requires=['psutil'])"


@pytest.fixture(autouse=True)
def _published(index, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    for name, version in (("backend", "1"), ("setuptools", "1"), ("lib", "1"), ("lib", "2"), ("uv", "1")):
        index.add(name, version)


def entry(lock, name):
    return next(each for each in lock["packages"] if each["name"] == name)


def test_an_sdist_brings_its_dependencies_and_its_build_moves_none(project, index):
    files = {"pyproject.toml": pyproject(build=["backend", "lib>=2"]), "app/a.py": "a = 1"}
    make_sdist(index.folder, "app", "1", files, requires=["lib<2"])
    lock = project.lock()
    assert [(each["name"], each["version"]) for each in lock["packages"]] == [("app", "1"), ("lib", "1")]
    assert entry(lock, "app")["source"]["built_with"] == ["backend==1", "lib==2"]
    stored = read_lock(Path(lock["path"]))
    assert (stored.format, stored.text) == (3, Path(lock["path"]).read_text())
    index.add("backend", "2")
    project.declare(["app", "uv"])
    assert entry(project.lock(), "app")["source"]["built_with"] == ["backend==1", "lib==2"]


def test_rules_forbid_a_build_or_put_wheels_first(project, index):
    index.add("app", "1")
    make_sdist(index.folder, "app", "2")
    assert project.versions() == {"app": "2"}
    project.rule("wheels", 'prefer-wheels = "*"')
    assert project.run("lock", "--check").exit_code == 1
    assert project.versions("--upgrade") == {"app": "1"}
    assert project.versions("--require", "app==2") == {"app": "2"}
    project.rule("wheels", 'no-build = "a*"')
    assert project.run("lock", "--check").exit_code == 0
    assert "rule wheels forbids building it" in project.refusal("--require", "app==2")


def test_an_sdist_is_no_way_round_a_wheel_for_another_cuda(project, index):
    index.add("app", "2", files=linking(12), tag=AMD64)
    for version in ("1", "2"):
        make_sdist(index.folder, "app", version)
    said = project.refusal()
    assert "needs libcudart.so.12" in said and "pass --cuda 12.8" in said
    assert project.versions("--require", "app<2") == {"app": "1"}


def test_a_late_requirement_admits_an_older_sdist(project, index):
    make_sdist(index.folder, "lib", "0.9")
    index.add("app", "1", requires=["lib", "late"])
    index.add("late", "1", requires=["lib==0.9.*"])
    assert project.versions()["lib"] == "0.9"


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[build-system]\nrequires = ["wheel-stub"]'},
        {"setup.py": "import sys\nsys.exit('use another name')", "src/app/__init__.py": ""},
    ],
)
def test_a_stub_is_never_taken(project, index, files):
    make_sdist(index.folder, "app", "2", files)
    assert "its sdist is a stub" in project.refusal()
    index.add("app", "1")
    assert project.versions() == {"app": "1"}


def test_a_back_end_is_asked_once_and_the_lock_keeps_its_answer(project, index, monkeypatch):
    asked = []

    def ask(_project, _base, _spec, _lock, package):
        asked.append(package.source.built_with)
        metadata = Metadata(name="app", version="1", requires=["lib<2"])
        return Answer(build_requires=["backend"], metadata=metadata if len(asked) > 1 else None)

    monkeypatch.setattr(sources, "ask_backend", ask)
    make_sdist(index.folder, "app", "1", {"setup.py": "", "a.py": "a = 1"}, requires=["lib"], dynamic=True)
    assert project.versions() == {"app": "1", "lib": "1"}
    project.declare(["app", "uv"])
    assert project.versions()["lib"] == project.versions("--arch", "arm64")["lib"] == "1"
    assert asked == [("setuptools==1",), ("backend==1", "setuptools==1")]


def test_an_extension_gets_the_locked_torch_nvcc_and_the_sms(index, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_INDEX_PYTORCH", index.url)
    for version, major in (("2.8", 12), ("2.11", 13), ("2.12", 13)):
        index.add("torch", version, files=linking(major), requires=["lib"], tag=AMD64)
    index.add("cuda-toolkit", "13.0.3", requires=["nvidia-cuda-nvcc; extra == 'nvcc'"])
    for name, version in (("nvidia-cuda-nvcc", "13.0.88"), ("psutil", "1"), ("unrelated", "1")):
        index.add(name, version)
    files = {"setup.py": SETUP, "pyproject.toml": '[build-system]\nrequires = ["torch>=2.12"]', "k.cu": ";"}
    make_sdist(index.folder, "ext", "1", files, requires=["torch"])
    project = PaperProject(tmp_path / "own")
    (project.root / "constraints/platforms.toml").unlink()
    stack = 'stack = { name = "own", release = "1", requires = ["ext", "torch<2.12", "unrelated"] }'
    project.write("stack.toml", f'extends = "gpubake:cuda"\n{stack}\nremove.cuda."13.0" = ["toolkit"]')
    lock = project.lock()
    source = entry(lock, "ext")["source"]
    assert [each["name"] for each in lock["packages"]] == ["ext", "lib", "torch", "unrelated"]
    assert source["built_with"] == [
        "cuda-toolkit==13.0.3",
        "lib==2",
        "nvidia-cuda-nvcc==13.0.88",
        "psutil==1",
        "torch==2.11",
    ]
    assert source["env"]["TORCH_CUDA_ARCH_LIST"] == "9.0;10.0;10.3;12.0"
    assert "ways out: pass --base cuda12.8" in project.refusal("--cuda", "12.8")


def test_a_branch_stays_at_its_commit_until_it_is_upgraded(project, tmp_path):
    tree = Tree(tmp_path / "app", {"pyproject.toml": pyproject(dependencies=["lib<2"])})
    first = tree.commit()
    project.declare([f"app @ {tree.url}@main"])
    assert entry(project.lock(), "app")["tree"]["commit"] == first
    second = tree.commit({"pyproject.toml": pyproject(version="2")})
    project.declare([f"app @ {tree.url}@main", "uv"])
    assert project.versions() == {"app": "1", "lib": "1", "uv": "1"}
    assert entry(project.lock("--upgrade", "app"), "app")["tree"]["commit"] == second
    assert f"app @ {tree.url}@{second}\n" in project.run("export", "--format", "requirements").stdout
    project.declare([f"other @ {tree.url}@main"])
    assert "is the package app, and is required as other" in project.refusal(status=2)


def test_the_projects_own_code_may_change_and_its_requirements_may_not(project):
    tree = Tree(project.root, {"pyproject.toml": pyproject(dependencies=["lib<2"]), "app/__init__.py": ""})
    project.declare(["app @ ."])
    assert project.versions() == {"app": "1", "lib": "1"}

    def rendered():
        assert project.run("render").exit_code == 0
        (archive,) = project.root.glob("build/dockerfiles/*/amd64/files/*")
        return archive.name

    first = rendered()
    assert (rendered(), (project.root / "dockerfiles").exists()) == (first, False)
    tree.write({"app/__init__.py": "edited = True"})
    assert (project.run("lock", "--check").exit_code, rendered() == first) == (0, False)
    tree.write({"pyproject.toml": pyproject(dependencies=["lib>1"])})
    assert "has other requirements than the locked ones" in project.refusal("--check")
    assert project.versions()["lib"] == "2"


def test_other_bytes_at_a_url_or_path_are_refused(project, index):
    wheel = index.add("app", "1")
    for url in (index.url.replace("simple", "files") + wheel.name, f"../index/{wheel.name}"):
        project.declare([f"app @ {url}"])
        locked = entry(project.lock(), "app")
        index.add("app", "1", files={"app.py": repr(url)})
        assert (locked["url"], "--upgrade app" in project.refusal("--upgrade")) == (url, True)
        assert entry(project.lock("--upgrade", "app"), "app")["sha256"] != locked["sha256"]


@pytest.mark.parametrize(
    "url",
    [
        "git+https://me:hunter2@localhost/a",
        "https://localhost/a.zip?t=hunter2",
        "https://localhost/hunter2/a.zip",
    ],
)
def test_a_url_that_may_hold_a_credential_is_refused_and_not_shown(project, url):
    project.declare([f"app @ {url}"])
    assert "hunter2" not in project.refusal(status=2)


def test_only_a_source_that_the_user_names_may_name_a_url(project, index):
    url = index.url.replace("simple", "files") + "lib-1-py3-none-any.whl"
    index.add("app", "1", requires=[f"lib @ {url}"])
    assert f"put `lib @ {url}` in `requires`" in project.refusal()
    project.declare(["app", f"lib @ {url}"])
    assert project.versions()["lib"] == "1"


def test_a_refusal_names_every_package_and_its_rules_lock(project, index):
    index.add("app", "1", requires=["one", "two==2", "lib==1", "other"])
    index.add("other", "1", requires=["lib==2"])
    index.add("one", "1", tag=ARM64)
    index.add("two", "1")
    index.add("two", "2", tag=ARM64)
    said = project.refusal()
    assert set(said.partition("error: no ")[2].partition(" fits")[0].replace(" or", ",").split(", ")) == {
        "one",
        "two",
        "lib",
    }
    project.write("pasted.toml", said[said.index("[[rules]]") : said.index("ways out:")])
    assert project.versions() == {"app": "1", "lib": "2", "other": "1", "two": "1"}


def test_a_clash_on_a_stray_file_is_a_warning(project, index):
    project.write("checks.toml", 'checks.inert = "test/*"')
    index.add("app", "1", files={"test/test_utils.py": "1"}, requires=["other"])
    index.add("other", "1", files={"test/test_utils.py": "2"})
    (warning,) = json.loads(project.run("lock", "--json").stdout)["warnings"]
    assert warning.startswith("app and other own test/test_utils.py with different bytes")
