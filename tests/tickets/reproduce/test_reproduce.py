import json
import shutil
from pathlib import Path

import pytest

from builder.files import sha256_of
from builder.spec.lock import read_lock
from tests.helpers import pastes
from tests.helpers.cli import gpubake
from tests.helpers.index import LocalIndex
from tests.helpers.stack import platform_tag
from tests.helpers.stack_elf import library
from tests.helpers.wheels import make_wheel

HEALTHY = """\
cuda-toolkit==13.0.3
mooncake-transfer-engine-cuda13==0.3.13.post1
nvidia-cuda-runtime==13.0.96
sglang==0.5.22
sglang-kernel==0.4.9
tinydep==1.0
torch==2.14.1
"""
OLD_MOONCAKE = HEALTHY.replace("-cuda13==0.3.13.post1", "==0.3.7.post2")


@pytest.fixture
def reproduce(unbuilt_stack, tmp_path):
    def run(text, *options, status=None):
        (tmp_path / "ticket.txt").write_text(text)
        arguments = ("reproduce", tmp_path / "ticket.txt", "--no-build", "--json", "-o", tmp_path / "copy")
        result = unbuilt_stack.run(*arguments, *options)
        if status:
            assert result.exit_code == status
            return result.stderr
        answer = json.loads(result.stdout or pytest.fail(result.stderr))
        assert result.exit_code == bool(errors(answer))
        return answer

    return run


def errors(answer):
    return [(f["check"], *f["packages"]) for f in answer["findings"] if f["severity"] == "error"]


def versions(answer):
    return {package["name"]: package["version"] for package in answer["packages"]}


def listed(text):
    return dict(line.split("==") for line in text.split())


def changes(answer):
    difference = answer["fix"]["difference"]
    return {c["name"]: (c["before"], c["after"]) for c in difference["gpu_stack"] + difference["packages"]}


def add_cuda(stack, name, version, major, path=None, folder=None, **wheel):
    files = {path or f"{name.replace('-', '_')}/ops.so": library("amd64", needed=[f"libcudart.so.{major}"])}
    return make_wheel(
        folder or stack.index.folder, name, version, files=files, tag=platform_tag("amd64"), **wheel
    )


def test_a_freeze_locks_to_the_same_hashes_in_a_project_that_stands_alone(unbuilt_stack, reproduce, tmp_path):
    original = unbuilt_stack.lock("amd64")
    unbuilt_stack.index.add("tinydep", "2.0")
    answer = reproduce(HEALTHY)
    assert [p["sha256"] for p in answer["packages"]] == [p.sha256 for p in original.packages]
    assert (answer["findings"], answer["missing"], answer["difference"]["unchanged"]) == ([], [], 7)
    assert [guess.split(":")[0] for guess in answer["guesses"][:2]] == ["the CPU is amd64", "Python is 3.11"]
    assert gpubake("-C", tmp_path / "copy", "render", "--all", "--check").exit_code == 0


def test_rules_report_and_do_not_repair(unbuilt_stack, reproduce):
    unbuilt_stack.index.add("flashinfer-python", "0.7.1", requires=["tinydep>=5"])
    unbuilt_stack.index.add("flashinfer-cubin", "0.6.0")
    text = HEALTHY + "nvidia-cuda-runtime-cu12==12.9.79\nflashinfer-python==0.7.1\nflashinfer-cubin==0.6.0\n"
    answer = reproduce(text)
    assert versions(answer) == listed(text)
    assert errors(answer) == [
        ("cudart", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"),
        ("rules", "flashinfer-python", "flashinfer-cubin"),
        ("rules", "tinydep", "flashinfer-python"),
    ]


def test_no_private_runtime_is_given_to_a_paste(reproduce, tmp_path):
    answer = reproduce("GPU 0: NVIDIA GB200\n" + OLD_MOONCAKE)
    (path,) = (tmp_path / "copy" / "constraints" / "locks").iterdir()
    assert (answer["target"]["arch"], read_lock(path).private_runtimes) == ("arm64", ())
    assert errors(answer) == [("linkage", "mooncake-transfer-engine")]


def test_a_lock_keeps_its_private_runtime_and_needs_no_index(unbuilt_stack, reproduce, tmp_path):
    lock = unbuilt_stack.lock("arm64")
    unbuilt_stack.index.requests.clear()
    assert errors(reproduce(lock.text)) == unbuilt_stack.index.requests == []
    (copy,) = map(read_lock, (tmp_path / "copy" / "constraints" / "locks").iterdir())
    assert (copy.packages, copy.private_runtimes[0]) == (lock.packages, lock.private_runtimes[0])


def test_their_loader_path_is_kept_and_the_runtime_loads_by_name(reproduce):
    path = "LD_LIBRARY_PATH=/usr/lib:/srv/venv/lib/python3.11/site-packages/nvidia/nccl/lib/"
    dockerfile = Path(reproduce(f"nvidia-cuda-runtime-cu12==12.9.79\n{path}")["dockerfile"]).read_text()
    assert all(f"site-packages/nvidia/{name}/lib" in dockerfile for name in ("nccl", "cuda_runtime"))


def test_the_cpu_and_python_are_told_from_the_wheels(unbuilt_stack, reproduce):
    unbuilt_stack.index.add("native", "1.0", tag="cp312-cp312-manylinux_2_28_aarch64")
    unbuilt_stack.write(
        "more.toml", '[bases.py]\nreference = "py.invalid/py:3.13"\nglibc = "2.36"\npython = "3.13"'
    )
    answer = reproduce(HEALTHY + "native==1.0\n")
    assert (answer["target"]["arch"], answer["target"]["python"], answer["missing"]) == ("arm64", "3.12", [])
    assert any(guess.startswith("the base is py.invalid/py:3.12") for guess in answer["guesses"])


def test_unlisted_packages_are_dated_to_the_listed_ones(unbuilt_stack, reproduce):
    unbuilt_stack.require("pip")
    unbuilt_stack.index.add("pip", "1.0")
    for name in ("tinydep", "pip"):
        newer = unbuilt_stack.index.add(name, "2.0")
        unbuilt_stack.index.details[newer.name] = {"upload-time": "2024-06-01T00:00:00Z"}
    answer = reproduce("sglang==0.5.22\n")
    assert [versions(answer)[name] for name in ("tinydep", "pip", "torch")] == ["1.0", "1.0", "2.14.1"]
    assert "as of 2020-01-01, the date of the newest listed wheel: " in answer["guesses"][-1]
    assert versions(reproduce("sglang==0.5.22\n", "--as-of", "2024-06-01"))["tinydep"] == "2.0"


def test_what_cannot_be_had_is_listed_and_no_stranger_takes_its_place(unbuilt_stack, reproduce):
    text = HEALTHY.replace("tinydep==1.0", "tinydep @ file:///srv/tinydep-1.0-py3-none-any.whl")
    answer = reproduce(text + "-e git+https://example.com/t.git#egg=tool\ninternal==3.1\napt 1.1build1\n")
    assert {each["name"] for each in answer["missing"]} == {"tinydep", "tool", "internal", "apt"}
    assert "tinydep" not in versions(answer)
    assert {c["name"] for c in answer["difference"]["packages"] if c["kind"] == "removed"} >= {"tinydep"}


def test_a_private_wheel_can_be_handed_over(reproduce, tmp_path):
    wheel = make_wheel(tmp_path / "sent", "internal", "3.1")
    answer = reproduce(HEALTHY + "internal==3.1\n", "--wheel", wheel)
    assert (versions(answer)["internal"], answer["missing"]) == ("3.1", [])
    assert (tmp_path / "copy" / "wheels" / wheel.name).read_bytes() == wheel.read_bytes()


def test_a_url_is_fetched_only_with_the_flag(reproduce, tmp_path):
    with LocalIndex(tmp_path / "theirs") as theirs:
        wheel = theirs.add("internal", "3.1")
        text = f"{HEALTHY}internal @ {theirs.url.replace('simple', 'files')}{wheel.name}\n"
        assert "--allow-urls" in reproduce(text)["missing"][0]["reason"]
        assert theirs.requests == []
        assert versions(reproduce(text, "--allow-urls"))["internal"] == "3.1"


def test_an_image_named_by_a_paste_is_not_fetched_unasked(reproduce):
    message = reproduce(pastes.INSPECT, status=2)
    assert f"gpubake reproduce {pastes.DIGEST}" in message
    assert "nightlies vanish" in message


def test_a_folder_with_other_files_is_left_alone(reproduce, tmp_path):
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "notes.txt").write_text("mine")
    assert "holds other files" in reproduce(HEALTHY, status=2)
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["notes.txt"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["constraints/found.toml", "constraints/releases/mine.toml", "constraints/locks/mine.toml", None]
)
def test_a_second_run_keeps_what_the_user_changed_or_made(reproduce, tmp_path, name):
    dockerfile = Path(reproduce(HEALTHY)["dockerfile"])
    path = tmp_path / "copy" / name if name else dockerfile
    with path.open("a") as file:
        file.write("# mine\n")
    before = contents(tmp_path / "copy")
    assert path.name in reproduce(HEALTHY, status=2)
    assert contents(tmp_path / "copy") == before


def test_a_second_run_replaces_its_own_files_and_no_others(reproduce, tmp_path):
    wheel = make_wheel(tmp_path / "sent", "internal", "3.1")
    reproduce(HEALTHY + "internal==3.1\n", "--wheel", wheel)
    copy = tmp_path / "copy"
    assert gpubake("-C", copy, "render", "--all").exit_code == 0
    mine = [copy / "notes.txt", copy / "constraints/.found.toml.swp"]
    for path in mine:
        path.write_text("mine")
    assert "internal" in versions(reproduce(HEALTHY + "internal==3.1\n", "--wheel", copy / "wheels"))
    assert "internal" not in versions(reproduce(HEALTHY))
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert list((copy / "wheels").iterdir()) == []


def test_without_output_an_edited_reproduction_gets_a_neighbour(unbuilt_stack, tmp_path):
    (tmp_path / "ticket.txt").write_text(HEALTHY)

    def run():
        result = unbuilt_stack.run("reproduce", tmp_path / "ticket.txt", "--no-build", "--json")
        return Path(json.loads(result.stdout)["folder"])

    first = run()
    (first / "constraints/found.toml").write_text("# mine")
    assert run() == run() == first.with_name(f"{first.name}-2")
    assert (first / "constraints/found.toml").read_text() == "# mine"


def test_a_build_for_another_cuda_comes_from_that_cudas_index(unbuilt_stack, reproduce, tmp_path):
    for tag, major in (("cu129", 12), ("cu130", 13)):
        add_cuda(unbuilt_stack, "jit", f"1.0+{tag}", major, folder=unbuilt_stack.folder / tag)
    unbuilt_stack.write("more.toml", '[indexes.jit]\nurl = "{cuda}"\npackages = "jit"')
    answer = reproduce(HEALTHY + "jit==1.0+cu129\n")
    assert (versions(answer)["jit"], errors(answer)) == ("1.0+cu129", [("linkage", "jit")])
    assert changes(reproduce(HEALTHY + "jit==1.0+cu129\n", "--fix")) == {"jit": ("1.0+cu129", "1.0+cu130")}


def test_the_installed_files_tell_builds_of_one_version_apart(unbuilt_stack, tmp_path):
    site = tmp_path / "site-packages"
    add_cuda(unbuilt_stack, "kernel", "1.0", 12)
    theirs = add_cuda(unbuilt_stack, "kernel", "1.0", 13, folder=unbuilt_stack.folder / "other")
    unbuilt_stack.write("more.toml", '[indexes.other]\nurl = "other"\npackages = "kernel"\nfallback = true')
    shutil.unpack_archive(theirs, site, "zip")
    answer = json.loads(unbuilt_stack.run("reproduce", site, "--no-build", "--json").stdout)
    assert [(p["index"], p["sha256"]) for p in answer["packages"]] == [("other", sha256_of(theirs))]


def test_fix_removes_the_orphan_and_nothing_else(unbuilt_stack, reproduce):
    add_cuda(unbuilt_stack, "nvidia-cublas-cu12", "12.9.1", 12)
    unbuilt_stack.index.add("tinydep", "2.0")
    answer = reproduce(HEALTHY + "nvidia-cuda-runtime-cu12==12.9.79\nnvidia-cublas-cu12==12.9.1\n", "--fix")
    assert changes(answer) == {"nvidia-cuda-runtime-cu12": ("12.9.79", None)}
    assert answer["fix"]["commands"] == ["python -m pip uninstall -y nvidia-cuda-runtime-cu12"]
    assert errors(answer) == []


def test_fix_leaves_alone_what_is_harmless_beside_another_cuda(unbuilt_stack, reproduce):
    add_cuda(unbuilt_stack, "codec", "1.0", 12, path="codec.libs/libcudart-1a2b3c4d.so.12")
    for major in (12, 13):
        add_cuda(unbuilt_stack, f"nixl-cu{major}", "1.0", major)
    unbuilt_stack.index.add("nixl", "1.0", requires=["nixl-cu12", "nixl-cu13"])
    more = "codec==1.0 nixl==1.0 nixl-cu12==1.0 nixl-cu13==1.0 nvidia-cuda-runtime-cu12==12.9.79"
    answer = reproduce(HEALTHY + more, "--fix")
    assert (list(changes(answer)), errors(answer)) == (["nvidia-cuda-runtime-cu12"], [])
    assert [(f["severity"], f["packages"]) for f in answer["findings"]] == [("warning", ["codec"])]


@pytest.mark.parametrize("machine", ["", "GPU 0: NVIDIA GB200\n"])
def test_fix_takes_the_twin_for_the_right_cuda(reproduce, machine):
    answer = reproduce(machine + OLD_MOONCAKE, "--fix")
    assert (versions(answer), errors(answer)) == (listed(HEALTHY), [])


def test_fix_puts_back_the_files_that_an_uninstall_deletes(unbuilt_stack, reproduce):
    for major in (12, 13):
        add_cuda(unbuilt_stack, f"nvidia-nccl-cu{major}", "2.28", major, path="nvidia/nccl/libnccl.so.2")
    answer = reproduce(HEALTHY + "nvidia-nccl-cu12==2.28\nnvidia-nccl-cu13==2.28\n", "--fix")
    assert answer["fix"]["commands"] == [
        "python -m pip uninstall -y nvidia-nccl-cu12 && "
        "python -m pip install --force-reinstall --no-deps nvidia-nccl-cu13==2.28"
    ]


def test_fix_moves_a_dependency_and_keeps_the_release(unbuilt_stack, reproduce):
    add_cuda(unbuilt_stack, "torch", "2.13.0", 13)
    unbuilt_stack.add_sglang("0.5.23")
    answer = reproduce(HEALTHY.replace("2.14.1", "2.13.0"), "--fix")
    assert changes(answer) == {"torch": ("2.13.0", "2.14.1")}


def test_fix_changes_the_cuda_when_torch_is_the_odd_one(unbuilt_stack, reproduce):
    add_cuda(unbuilt_stack, "torch", "2.9.1", 12, requires=["nvidia-cuda-runtime-cu12==12.9.79"])
    text = HEALTHY.replace("2.14.1", "2.9.1") + "nvidia-cuda-runtime-cu12==12.9.79\n"
    assert reproduce(text)["target"]["cuda"] == "12.9"
    answer = reproduce(text, "--fix")
    assert (answer["target"]["cuda"], versions(answer), errors(answer)) == ("13.0", listed(HEALTHY), [])


def test_fix_moves_the_release_as_a_last_resort(unbuilt_stack, reproduce):
    unbuilt_stack.add_sglang("0.5.23", requires=["tinydep>=9"])
    answer = reproduce(HEALTHY.replace("0.5.22", "0.5.23"), "--fix")
    assert (changes(answer), errors(answer)) == ({"sglang": ("0.5.23", "0.5.22")}, [])


def test_fix_leaves_a_coherent_environment_alone(reproduce):
    answer = reproduce(HEALTHY, "--fix")
    assert (changes(answer), answer["fix"]["commands"], versions(answer)) == ({}, [], listed(HEALTHY))


def test_fix_says_when_there_is_no_repair(unbuilt_stack, reproduce):
    add_cuda(unbuilt_stack, "plugin", "1.0", 12)
    assert "libcudart.so.12" in reproduce(HEALTHY + "plugin==1.0\n", "--fix", status=1)


def test_a_project_that_extends_another_gives_one_that_stands_alone(unbuilt_stack, tmp_path):
    (tmp_path / "child/constraints").mkdir(parents=True)
    (tmp_path / "child/constraints/own.toml").write_text(f'extends = "{unbuilt_stack.folder}"')
    (tmp_path / "ticket.txt").write_text(HEALTHY)
    options = ("--arch", "amd64", "--no-build", "--json", "-o", tmp_path / "copy")
    result = gpubake("-C", tmp_path / "child", "reproduce", tmp_path / "ticket.txt", *options)
    assert versions(json.loads(result.stdout or pytest.fail(result.stderr))) == listed(HEALTHY)
    shutil.rmtree(unbuilt_stack.constraints)
    assert gpubake("-C", tmp_path / "copy", "lock", "--all", "--check").exit_code == 0


def test_fix_repairs_a_list_with_no_torch(unbuilt_stack, reproduce):
    unbuilt_stack.index.add("tinydep", "2.0")
    unbuilt_stack.index.add("client", "1.0", requires=["tinydep>=2"])
    answer = reproduce("client==1.0\ntinydep==1.0\n", "--fix")
    assert (changes(answer), errors(answer)) == ({"tinydep": ("1.0", "2.0")}, [])
