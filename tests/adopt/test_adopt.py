import hashlib
import json
import subprocess
import sys
import tomllib

import pytest
import tomlkit
from uv import find_uv_bin

from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.index import LocalIndex
from tests.helpers.subjects import write_folder
from tests.helpers.wheels import make_wheel

PYPROJECT = """
[project]
name = "My_Service"
version = "1.2"
requires-python = ">=3.11"
dependencies = ["app[fast]", "windows-only; sys_platform == 'win32'"]
optional-dependencies.docs = ["other"]
[tool.uv]
constraint-dependencies = ["lib<2"]
"""
PINNED = {"app": "1", "lib": "1", "speed": "1"}


@pytest.fixture
def adopt(index, tmp_path, monkeypatch):
    """Writes files, runs `init --from` on the first, and returns the result."""
    monkeypatch.chdir(tmp_path)
    for name in ("pytorch", "sglang", "flashinfer", "flashinfer_jit"):
        monkeypatch.setenv(f"GPUBAKE_INDEX_{name.upper()}", index.url)
    index.add("app", "1", requires=["lib", "speed; extra == 'fast'"])
    for name in ("lib", "speed", "other", "windows-only", "uv"):
        index.add(name, "1")

    def run(files, status=0):
        write_folder(tmp_path, {name: text for name, text in files.items() if text is not None})
        result = gpubake("init", "new", "--from", next(iter(files)))
        assert result.exit_code == status, result.output
        return result

    return run


def lock(*options):
    return gpubake("-C", "new", "lock", "--json", *(options or ("--arch", "amd64")))


def versions(*options):
    result = lock(*options)
    assert result.exit_code == 0, result.stderr
    answer = json.loads(result.stdout)
    assert answer["warnings"] == []
    return {package["name"]: package["version"] for package in answer["packages"]}


def written(tmp_path):
    return "".join(path.read_text() for path in (tmp_path / "new/constraints").glob("*.toml"))


def test_includes_constraints_and_markers(adopt, index):
    index.add("lib", "2")
    index.add("lib", "3")
    adopt(
        {
            "requirements.txt": "-r more/base.txt  # comment\nother; platform_machine == 'aarch64'\n",
            "more/base.txt": "App[fast]==1\n-c pins.txt\n-r ../requirements.txt\n",
            "more/pins.txt": "lib==1; platform_machine == 'x86_64'\n"
            "lib==2; platform_machine != 'x86_64'\nunused==1",
        }
    )
    assert versions() == PINNED
    assert versions("--arch", "arm64") == PINNED | {"lib": "2", "other": "1"}
    assert gpubake("-C", "new", "render", "--arch", "amd64").exit_code == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_saved_on_windows(adopt, encoding):
    adopt({"requirements.txt": "app[fast]==1 \r\nlib==1\r\n".encode(encoding)})
    assert versions() == PINNED


def test_hashes_choose_the_file_and_refuse_any_other(adopt, index, tmp_path):
    wheel = index.add("lib", "2")
    index.add("lib", "2", tag="py3-none-manylinux_2_28_x86_64")
    sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
    adopt({"requirements.txt": f"lib==2 \\\n  --hash=sha256:{'0' * 64} \\\n  --hash=sha256:{sha256}\n"})
    assert json.loads(lock().stdout)["packages"][0]["filename"] == wheel.name
    wheel.unlink()
    assert "its sha256 is not among those of rule own-hashes" in lock("--arch", "amd64", "--upgrade").stderr


def test_index_options_are_kept_without_their_logins(adopt, tmp_path, monkeypatch):
    make_wheel(tmp_path / "wheels", "local", "1")
    with LocalIndex(tmp_path / "private") as private:
        private.add("ours", "1")
        private.credentials = "me:hunter2"
        url = private.url.replace("//", "//me:hunter2@")
        result = adopt({"requirements.txt": f"--extra-index-url {url}\n-f wheels\nours\nlocal\nlib\n"})
        assert "hunter2" not in result.output + written(tmp_path)
        assert "put the whole URL in GPUBAKE_INDEX_127_0_0_1" in result.stdout
        monkeypatch.setenv("GPUBAKE_INDEX_127_0_0_1", url)
        assert versions() == {"lib": "1", "local": "1", "ours": "1"}


def test_a_token_in_an_index_path_is_neither_written_nor_shown(adopt, index, tmp_path, monkeypatch):
    first, second = (f"https://localhost/{token}/simple" for token in ("hunter2", "hunter3"))
    output = adopt({"requirements.txt": f"--extra-index-url {first}\n--extra-index-url {second}\nlib"}).output
    assert "hunter" not in output + written(tmp_path) + lock().output
    monkeypatch.setenv("GPUBAKE_INDEX_LOCALHOST", index.url)
    assert "GPUBAKE_INDEX_LOCALHOST_2" in lock().stderr
    monkeypatch.setenv("GPUBAKE_INDEX_LOCALHOST_2", index.url)
    assert versions() == {"lib": "1"}
    monkeypatch.delenv("GPUBAKE_INDEX_LOCALHOST")
    assert lock("--arch", "amd64", "--check").exit_code == 0


def test_a_path_that_is_said_to_be_public_is_kept(adopt, tmp_path):
    adopt({"requirements.txt": "-i https://localhost/team-red/simple#public\nlib"})
    spec = Project(tmp_path / "new").spec
    assert (spec.index_url("localhost"), spec.stack.unsettled) == ("https://localhost/team-red/simple", ())


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "git+https://me:hunter2@localhost/x.git#egg=x",
        "lib @ git+https://me:hunter2@localhost/lib.git",
        "lib @ git+https://${TOKEN}@localhost/lib.git",
        "lib @ https://localhost/hunter2/lib-1-py3-none-any.whl",
        "x @ https://localhost/x-1-py3-none-any.whl?token=hunter2",
        "./x-1-py3-none-any.whl",
        "--pre",
        "--no-binary :all:",
        "--no-index",
        "lib=1",
        "--index-ulr https://localhost/simple",
        "x==${VERSION}",
        "-r https://localhost/more.txt",
        "-f https://localhost/links.html",
        "--index-url ${INDEX}",
        "--extra-index-url https://${HOST}/simple",
        "-i https://me:hunter2@localhost/simple",
        "-i https://localhost/hunter2/simple",
        "-i localhost:8080/hunter2/simple",
        "lib --hash=sha512:00",
    ],
)
def test_what_cannot_be_carried_over_stops_the_lock_until_it_is_deleted(adopt, tmp_path, line):
    output = adopt({"requirements.txt": f"app\n{line}\n"}).stdout
    assert len(output.partition("Not carried over:\n")[2].splitlines()) == 2
    result = lock()
    assert (result.exit_code, len(result.stderr.partition("error: ")[2].splitlines())) == (2, 3)
    assert "constraints/own.toml:" in result.stderr and not (tmp_path / "new/constraints/locks").exists()
    assert "hunter2" not in output + result.output + written(tmp_path)
    own = tmp_path / "new/constraints/own.toml"
    tables = tomllib.loads(own.read_text())
    del tables["stack"]["unsettled"]
    tables.pop("indexes", None)
    own.write_text(tomlkit.dumps(tables))
    assert versions() == {"app": "1", "lib": "1"}


@pytest.mark.parametrize("line", ["x; sys_platform == 'darwin'", "--trusted-host localhost"])
def test_what_cannot_change_the_packages_is_only_listed(adopt, line):
    assert "Not carried over" in adopt({"requirements.txt": f"lib\n{line}\n"}).stdout
    assert versions() == {"lib": "1"}


def test_a_line_that_cannot_be_read_is_not_stored(adopt, tmp_path):
    adopt({"requirements.txt": "lib\nTOKEN=hunter2"})
    assert "hunter2" not in written(tmp_path)


PROJECT = '[project]\nname = "service"\nversion = "1"\ndependencies = ["app", "lib"]\n'
UV_LOCK = """version = 1
[[package]]
name = "service"
source = { editable = "." }
dependencies = [{ name = "other" }, { name = "lib" }]
[[package]]
name = "lib"
source = { git = "https://me:secret@localhost/lib.git" }
[[package]]
name = "other"
version = "1"
source = { registry = "index" }
wheels = [{ path = "other-1-py3-none-any.whl" }]
"""
PYLOCK = """lock-version = "1.0"
created-by = "a"
[[packages]]
name = "lib"
directory = { path = "lib" }
[[packages]]
name = "app"
version = "1"
wheels = [{ url = "https://localhost/app-1-py3-none-any.whl", hashes = { sha256 = "SHA256" } }]
"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "app\nLib @ git+https://me:secret@localhost/lib.git"),
        ("pyproject.toml", PROJECT.replace('"lib"', '"Lib @ git+https://me:secret@localhost/lib.git"')),
        ("pyproject.toml", PROJECT + '[tool.uv.sources]\nlib = { path = "lib" }'),
        ("pyproject.toml", '[project]\nname = "Lib"\ndependencies = ["app"]'),
        ("uv.lock", UV_LOCK),
        ("pylock.toml", PYLOCK),
    ],
    ids=["requirements", "url", "source", "itself", "uv", "pylock"],
)
def test_a_private_package_is_supplied_and_never_taken_from_the_index(adopt, tmp_path, name, text):
    sha256 = hashlib.sha256((tmp_path / "index/app-1-py3-none-any.whl").read_bytes()).hexdigest()
    adopt({name: text.replace("SHA256", sha256)})
    assert versions("--arch", "amd64", "--wheel", make_wheel(tmp_path / "ours", "lib", "7"))["lib"] == "7"
    for command in ("lock", "render"):
        result = gpubake("-C", "new", command, "--arch", "amd64")
        assert result.exit_code == 2 and "pass it with --wheel" in result.stderr


def test_a_source_tree_settles_its_package(adopt):
    tree = '[project]\nname = "lib"\nversion = "7"\n[build-system]\nrequires = []\nbuild-backend = "own"'
    adopt({"requirements.txt": "app\nlib @ git+https://localhost/lib.git", "lib/pyproject.toml": tree})
    assert versions("--arch", "amd64", "--source", "./lib") == {"app": "1", "lib": "7"}


@pytest.mark.parametrize(
    ("more", "beside", "named"),
    [
        ('[tool.uv]\nresolution = "lowest"', {}, "tool.uv.resolution"),
        ('[tool.uv]\nfind-links = ["wheels"]', {}, "tool.uv.find-links"),
        ('[[tool.poetry.source]]\nname = "ours"', {}, "tool.poetry.source"),
        ("", {"member/uv.toml": ""}, "uv.toml"),
    ],
)
def test_other_sources_of_a_pyproject_stop_the_lock(adopt, more, beside, named):
    adopt({"member/pyproject.toml": PROJECT + more, **beside})
    assert f"  {named}: " in lock().stderr


@pytest.mark.parametrize("name", ["pyproject.toml", "uv.lock", "pylock.toml", "exported.txt"])
def test_the_files_of_a_real_uv_project(adopt, index, tmp_path, name):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    uv = [find_uv_bin(), "--no-cache", "--quiet"]
    env = {"UV_DEFAULT_INDEX": index.url, "UV_PYTHON": sys.executable, "HOME": str(tmp_path)}
    subprocess.run([*uv, "lock"], env=env, check=True)
    if not (tmp_path / name).exists():
        subprocess.run([*uv, "export", "--output-file", name], env=env, check=True)
    index.add("lib", "2")
    index.add("speed", "2")
    output = adopt({name: None}).stdout
    assert versions() == PINNED | ({"speed": "2"} if name == "pyproject.toml" else {})
    if name in ("pyproject.toml", "uv.lock"):
        stack = Project(tmp_path / "new").spec.stack
        assert (stack.name, stack.release, "the extra docs" in output) == ("my-service", "1.2", True)
    assert ("own-hashes" in written(tmp_path)) == (name != "pyproject.toml")


def test_a_pylock_gives_its_default_groups_and_its_python(adopt, index, tmp_path):
    def package(name, marker):
        wheel = index.add(name, "2", tag="cp312-cp312-manylinux_2_28_x86_64")
        hashes = f'{{ sha256 = "{hashlib.sha256(wheel.read_bytes()).hexdigest()}" }}'
        wheels = f'[{{ path = "index/{wheel.name}", hashes = {hashes} }}]'
        return f'[[packages]]\nname = "{name}"\nversion = "2"\nmarker = "{marker}"\nwheels = {wheels}\n'

    head = 'lock-version = "1.0"\ncreated-by = "a"\ndefault-groups = ["main"]\nextras = ["docs"]\n'
    adopt(
        {
            "pylock.toml": head
            + package("lib", "'main' in dependency_groups")
            + package("other", "'docs' in extras")
        }
    )
    assert (versions(), Project(tmp_path / "new").spec.stack.base) == ({"lib": "2"}, "python3.12")


@pytest.mark.parametrize(
    ("text", "cuda", "removed"),
    [
        ("lib", "13.0", []),
        ("torch==2.8.0+cu129", "12.9", []),
        ("nvidia-cuda-runtime-cu12==12.4.127", "12.4", []),
        ("--extra-index-url https://localhost/whl/cu128\ntorch", "12.8", []),
        ("torch==2.9.1+cu128\nnvidia-cudnn-cu12==9.10.2.21", "12.8", ["torch-2.9-cudnn"]),
        ("torch==2.8.0+cu128\nnvidia-cudnn-cu12==9.10.2.21\nsgl-kernel==0.3.20", "12.8", []),
        ("torch==2.11.0+cu130\ntorchaudio==2.11.0", "13.0", ["torch-one-build"]),
        ("torch==2.5.1", "12.8", ["toolkit-12.8"]),
        ("nvidia-cuda-runtime==13.0.96\nnvidia-cuda-nvcc==13.2.1", "13.0", ["toolkit-13.0"]),
    ],
)
def test_the_pins_decide_cuda_and_outrank_inherited_rules(adopt, tmp_path, text, cuda, removed):
    output = adopt({"requirements.txt": text}).stdout
    own = tomllib.loads((tmp_path / "new/constraints/own.toml").read_text())
    assert (own["extends"], own["stack"]["cuda"]) == ("gpubake:cuda", cuda)
    assert own.get("remove", {}).get("rules", []) == removed
    assert all(f"without the rule {rule}" in output for rule in removed)


@pytest.mark.parametrize(
    ("pins", "cuda", "first"),
    [
        ("nvidia-cuda-runtime==13.2.86", "13.2", "cuda-toolkit[nvcc,cccl,crt,nvvm]==13.2.*"),
        ("nvidia-cuda-runtime==13.0.96\nnvidia-cuda-nvcc==13.2.1", "13.0", "nvidia-cuda-nvcc"),
        ("nvidia-cuda-cccl==13.3.5", "13.0", "cuda-toolkit[nvcc,crt,nvvm]==13.0.*"),
    ],
)
def test_the_toolkit_follows_the_pins(adopt, tmp_path, pins, cuda, first):
    adopt({"requirements.txt": f"flashinfer-python\n{pins}"})
    declared = Project(tmp_path / "new").spec.cuda[cuda]
    assert (declared.toolkit[0], declared.toolkit_root) == (first, "nvidia/cu13")


def test_the_files_own_index_replaces_an_inherited_one(adopt, tmp_path):
    adopt({"requirements.txt": "-i https://localhost/whl/cu130\nflashinfer-jit-cache"})
    assert "flashinfer-jit" not in Project(tmp_path / "new").spec.indexes


def test_sglang_gets_its_rules_and_none_of_its_other_roots(adopt, tmp_path):
    adopt({"requirements.txt": "sglang[all]==0.5.21\nlib"})
    spec = Project(tmp_path / "new").spec
    assert (spec.stack.release, spec.releases) == ("0.5.21", {})
    assert spec.stack.requires == ("sglang=={release}", "sglang[all]==0.5.21", "lib")
    assert spec.rule("deep-ep-nccl") and spec.rule("cuda-tile-wheel") and spec.smoke.serve


@pytest.mark.parametrize(
    "text", ["vllm==0.26.0\nnixl==0.10.1", "sglang==0.5.22\nmooncake-transfer-engine==0.3.9"]
)
def test_a_pin_outranks_the_rules_of_features_and_gpus(adopt, text):
    assert "Wrote" in adopt({"requirements.txt": text}).stdout


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("requirements.txt", "# nothing", "names no package"),
        ("requirements.txt", "-r absent.txt", "requirements.txt:1 includes absent.txt"),
        ("requirements.txt", b"\xff\x00\x80", "is not text"),
        ("requirements.txt", "lib\n-c requirements.txt\nlib==1\nlib==2", "contradictory"),
        ("pyproject.toml", '[tool.poetry.dependencies]\nlib = "1"', "lists no dependencies"),
        ("pyproject.toml", '[project]\ndependencies = "lib"', "is not a list"),
        ("pyproject.toml", "[project]\ndependencies = [1]", "project.name: Field required"),
        ("pyproject.toml", '[project]\nname = 1\ndependencies = ["lib"]', "is not valid"),
        (
            "pyproject.toml",
            PROJECT + '[tool.uv]\noverride-dependencies = "lib"',
            "tool.uv.override-dependencies",
        ),
        ("pyproject.toml", PROJECT + '[tool.uv.workspace]\nmembers = ["/a/*"]', "tool.uv.workspace"),
        ("pyproject.toml", PROJECT + '[tool.uv.sources]\nlib = { index = "a" }', "the undeclared index a"),
        ("pyproject.toml", "[project", "pyproject.toml:1"),
        ("uv.lock", 'version = 2\n[[package]]\nname = "a"', "uv's format 2"),
        ("uv.lock", 'version = 1\n[[package]]\nname = "a"', "'source' is missing"),
        ("pylock.toml", 'lock-version = "2.0"', "is not valid"),
        ("poetry.lock", '[[package]]\nname = "a"', "is not a requirements.txt, pyproject.toml"),
    ],
)
def test_a_bad_file_gets_a_message_and_no_project(adopt, tmp_path, name, text, expected):
    assert expected in adopt({name: text}, status=2).stderr
    assert not (tmp_path / "new/constraints").exists()
