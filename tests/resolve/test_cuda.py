import random

import pytest

from tests.helpers.index import LocalIndex
from tests.helpers.project import AMD64, ARM64, linking
from tests.helpers.wheels import shared_library

VARIANTS = '[variants]\ncake = ["cake-cuda13", "cake"]\n'
PRIVATE = 'private-runtime = { package = "cake", library = "libcudart.so.12", donor = "runtime12==1" }'


def test_backtracks_past_a_build_for_the_other_major(project, index):
    index.add("app", "1", requires=["kernel"])
    index.add("kernel", "1", files=linking(13), tag=AMD64)
    index.add("kernel", "2", files=linking(12), tag=AMD64)
    assert project.versions()["kernel"] == "1"
    assert project.versions("--cuda", "12.8")["kernel"] == "2"


def test_a_binary_outranks_its_name(project, index):
    index.add("app", "1+cu130", files=linking(12, "app/ops.so"), tag=AMD64)
    message = project.refusal()
    assert "its app/ops.so needs libcudart.so.12, and this target provides libcudart.so.13" in message


def test_a_local_tag_speaks_when_the_binaries_do_not(project, index):
    for tag in ("cu128", "cu130", "cu132"):
        index.add("app", f"1+{tag}", files={"app/static.so": shared_library()}, tag=AMD64)
    assert project.versions() == {"app": "1+cu130"}
    assert project.versions("--cuda", "12") == {"app": "1+cu128"}


def test_a_wheel_with_a_module_for_each_major_fits_both(project, index):
    index.add("app", "1", files=linking(12, "hook.so") | linking(13, "hook_cu13.so"), tag=AMD64)
    assert [project.lock("--cuda", cuda)["packages"][0]["cuda"] for cuda in ("12", "13")] == [12, 13]


def test_a_cpu_build_is_refused_where_cuda_is_needed(project, index):
    project.declare(more='[components.app]\npackages = "app"\nneeds-cuda = true\n')
    requires = ["nvidia-cuda-runtime==13.0.1; platform_machine == 'x86_64'"]
    for tag in (AMD64, ARM64):
        index.add("app", "1", requires=requires, files={"app/cpu.so": shared_library()}, tag=tag)
    index.add("nvidia-cuda-runtime", "13.0.1")
    assert project.lock()["packages"][0]["cuda"] == 13
    assert f"app-1-{ARM64}.whl: a CPU-only build" in project.refusal("--arch", "arm64")


def test_a_fallback_index_is_asked_only_when_the_main_one_has_no_fit(project, index, tmp_path):
    index.add("app", "1", files=linking(12), tag=AMD64)
    with LocalIndex(tmp_path / "other") as other:
        other.add("app", "1+cu130", files=linking(13), tag=AMD64)
        project.declare(more=f'[indexes.other]\nurl = "{other.url}"\npackages = "app"\nfallback = true\n')
        assert project.versions("--cuda", "12.8") == {"app": "1"}
        assert other.requests == []
        assert project.lock()["packages"][0]["index"] == "other"
    message = project.refusal("--upgrade")
    assert "needs libcudart.so.12" in message
    assert "the index other may have one, but did not answer" in message


def test_picks_the_extra_that_fits(project, index):
    project.declare(["backend"], '[variants]\nbackend = ["app[cu12]", "app[cu13]"]\n')
    index.add("app", "1", requires=["lib12; extra == 'cu12'", "lib13; extra == 'cu13'"])
    for major in (12, 13):
        index.add(f"lib{major}", "1", files=linking(major), tag=AMD64)
    assert project.versions() == {"app": "1", "lib13": "1"}
    assert project.versions("--cuda", "12") == {"app": "1", "lib12": "1"}


@pytest.fixture
def cakes(project, index):
    project.declare(["cake"], VARIANTS)
    index.add("cake", "1", files=linking(12, "cake/engine.so"), tag=ARM64)
    index.add("cake", "2", files=linking(12, "cake/engine.so"), tag=ARM64)
    index.add("cake-cuda13", "2", files=linking(13, "cake/engine.so"), tag=ARM64)
    index.add("runtime12", "1", files={"cuda/libcudart.so.12": shared_library("libcudart.so.12")}, tag=ARM64)
    project.rule("old-cake", 'when = { gpu = "gb200" }', 'pin = "cake==1"', 'caveat = "no icing"', PRIVATE)
    return project


def test_a_pinned_variant_gets_its_private_runtime(cakes):
    lock = cakes.lock("--arch", "arm64")
    assert [(p["name"], p["version"], p["cuda"]) for p in lock["packages"]] == [("cake", "1", 12)]
    (runtime,) = lock["private_runtimes"]
    assert (runtime["member"], runtime["donor"]["name"]) == ("cuda/libcudart.so.12", "runtime12")
    assert lock["path"].endswith("v1-cu130-gb200-arm64.toml")
    assert all(part in lock["notes"][0] for part in ("no icing", "--gpu gb300", "--without-rule old-cake"))


def test_the_private_runtime_is_not_used_on_its_own_major(cakes):
    assert cakes.lock("--arch", "arm64", "--cuda", "12.8")["private_runtimes"] == []


def test_every_way_of_lifting_the_pin_gives_one_lock(cakes):
    ways = (["--gpu", "GB300"], ["--gpu", "none"], ["--without-rule", "old-cake"])
    locks = [cakes.lock("--arch", "arm64", *way) for way in ways]
    assert [p["name"] for p in locks[0]["packages"]] == ["cake-cuda13"]
    assert [lock["changed"] for lock in locks] == [True, False, False]


def test_without_the_private_runtime_the_pin_is_refused(cakes):
    cakes.rule("old-cake", 'when = { gpu = "gb200" }', 'pin = "cake==1"')
    assert cakes.refusal("--arch", "arm64").splitlines()[1:] == [
        "error: no cake fits app 1 / arm64 / CUDA 13.0 / gb200",
        "  the stack requires cake",
        "  cake-cuda13 2 and 1 more: rule old-cake pins cake==1",
        f"  cake-1-{ARM64}.whl: its cake/engine.so needs libcudart.so.12, "
        "and this target provides libcudart.so.13",
        "  rule old-cake (constraints/old-cake.toml:1): reason of old-cake",
        "ways out: pass --cuda 12.8, on which these requirements can be met, "
        "or give it a private runtime in rule old-cake, or pass --without-rule old-cake",
    ]


def test_a_supplied_native_build_needs_no_patch(cakes, tmp_path):
    wheel = LocalIndex(tmp_path / "mine").add("cake", "1", files=linking(13, "cake/engine.so"), tag=ARM64)
    lock = cakes.lock("--arch", "arm64", "--wheel", wheel)
    assert (lock["packages"][0]["index"], lock["private_runtimes"]) == ("supplied", [])


def test_two_variants_are_never_installed_together(project, index):
    project.declare(["cake", "app"], VARIANTS)
    index.add("app", "1", requires=["cake"])
    index.add("cake", "1")
    index.add("cake-cuda13", "2")
    assert project.versions() == {"app": "1", "cake": "1"}


def test_a_renamed_runtime_of_another_major_must_be_declared(project, index):
    index.add("app", "1", files={"app.libs/libcudart-1a2b3c4d.so.12.3.1": shared_library()}, tag=AMD64)
    assert "it carries app.libs/libcudart-1a2b3c4d.so.12.3.1" in project.refusal()
    project.rule("own", 'private-runtime = { package = "app", library = "libcudart.so.12" }')
    assert project.lock()["packages"][0]["rules"] == ["own"]


@pytest.mark.parametrize("needed", [("libcudart.so.12",), ()])
def test_a_large_library_is_judged_by_its_head(project, index, needed):
    source = "int puts(const char *); int answer(void) { return puts(0); }"
    library = shared_library(needed=needed, source=source, flags=("-lc",))
    kernels = random.Random(0).randbytes(24 * 2**20)
    index.add("app", "1", files={"app/ops.so": library + kernels}, tag=AMD64)
    assert project.lock("--cuda", "12")["packages"][0]["cuda"] == (12 if needed else None)
    assert index.bytes_sent < 2**20
