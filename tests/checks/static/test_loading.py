"""cudart, linkage, symbols and gpu-arch: each on a broken subject, and on its near twin."""

import subprocess

import pytest

from tests.helpers.subjects import (
    GPUS,
    OTHER_ARCH,
    SITE,
    SYSTEM,
    Link,
    for_other_cpu,
    image,
    kernel_library,
    own_results,  # noqa: F401
    package,
    problems,
    report,
    runtime,
    write_folder,
)
from tests.helpers.wheels import shared_library

ON_PATH = {"LD_LIBRARY_PATH": f"{SITE}/nvidia/cu13/lib"}
TO_RUNTIME = ("-Wl,-rpath,$ORIGIN:$ORIGIN/../../nvidia/cu13/lib",)


def needs(*libraries, name="engine", path="engine/ext.so", **wheel):
    return package(name, "1.0", {path: shared_library(None, libraries)}, **wheel)


def torch(version="2.9.1", cuda="13.0", c10="void _ZN3c103newEv(void) {}"):
    gpu = (f"libcudart.so.{cuda[:2]}",) if cuda else ()
    files = {
        "torch/version.py": f"cuda: Optional[str] = {cuda!r}\n",
        "torch/lib/libtorch_global_deps.so": shared_library(None, (*gpu, "libc10.so"), flags=TO_RUNTIME),
        "torch/lib/libc10.so": shared_library("libc10.so", source=c10),
    }
    return package("torch", version, files)


def test_two_runtimes_are_one_error_that_names_both(tmp_path):
    assert problems(image(tmp_path, runtime(13), torch()), "cudart,rules") == []
    [error] = problems(image(tmp_path, runtime(12), runtime(13), torch()), "cudart,rules")
    assert (error["check"], error["severity"]) == ("cudart", "error")
    assert error["packages"] == ["nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"]
    assert error["fix"].endswith("pip uninstall -y nvidia-cuda-runtime-cu12")


def test_a_system_runtime_counts_only_if_the_loader_finds_it(tmp_path):
    files = runtime(13) | {"/usr/local/cuda-12/lib64/libcudart.so.12": shared_library("libcudart.so.12")}
    assert problems(image(tmp_path, files), "cudart") == []
    [error] = problems(image(tmp_path, files, env={"LD_LIBRARY_PATH": "/usr/local/cuda-12/lib64"}), "cudart")
    assert "two CUDA runtimes load by name" in error["message"]


def test_a_runtime_that_a_later_layer_removed_is_gone(tmp_path):
    removal = {f"{SITE}/nvidia/.wh.cu12": "", f"{SITE}/.wh.nvidia_cuda_runtime_cu12-12.0.1.dist-info": ""}
    assert problems(image(tmp_path, runtime(12), runtime(13), removal), "cudart,files") == []


def test_the_runtime_must_be_the_targets(tmp_path):
    subject = image(tmp_path, runtime(12))
    assert problems(subject, "cudart") == []
    assert "the target is CUDA 13" in problems(subject, "cudart", "--cuda", "13")[0]["message"]


def test_a_renamed_runtime_of_another_major_must_be_declared(tmp_path):
    def with_copy(major):
        name = f"libcudart-1a2b3c4d.so.{major}"
        data = shared_library(name)
        return runtime(13) | package("mooncake-transfer-engine", "0.3.7.post2", {f"m.libs/{name}": data})

    assert problems(image(tmp_path, with_copy(13)), "cudart") == []
    subject = image(tmp_path, with_copy(12))
    [error] = problems(subject, "cudart")
    assert (error["severity"], error["message"].endswith("has a private CUDA 12 runtime")) == ("error", True)
    [warning] = problems(subject, "cudart", "--gpu", "gb200")
    assert (warning["severity"], "rule gb200-mooncake" in warning["message"]) == ("warning", True)


@pytest.mark.parametrize(("toolkit", "errors"), [("13.0", 0), ("12.4", 1)])
def test_torch_and_the_toolkit_share_a_major(tmp_path, toolkit, errors):
    nvcc = {f"/usr/local/cuda-{toolkit}/bin/nvcc": "", "/usr/local/cuda": Link(f"cuda-{toolkit}")}
    assert len(problems(image(tmp_path, runtime(13), torch(), nvcc), "cudart")) == errors


def test_a_hundred_files_for_the_other_major_are_one_error(tmp_path):
    def engine(major):
        library = shared_library(None, (f"libcudart.so.{major}", "libcuda.so.1"))
        return runtime(13) | package("engine", "1.0", {f"engine/e{n}.so": library for n in range(100)})

    assert problems(image(tmp_path, engine(13), env=ON_PATH), "linkage") == []
    [error] = problems(image(tmp_path, engine(12), env=ON_PATH), "linkage")
    assert (error["packages"], len(error["files"])) == (["engine"], 100)
    assert error["message"] == "engine 1.0 needs libcudart.so.12, and the target is CUDA 13"


def test_missing_system_libraries_name_their_apt_packages(tmp_path):
    engine = needs("libnuma.so.1", "libmlx5.so.1")
    system = {f"{SYSTEM}/{name}": shared_library(name) for name in ("libnuma.so.1", "libmlx5.so.1")}
    assert problems(image(tmp_path, system, engine), "linkage") == []
    [error] = problems(image(tmp_path, engine), "linkage")
    assert (error["fix"], error["files"]) == (
        "apt-get install ibverbs-providers libnuma1",
        [f"{SITE}/engine/ext.so"],
    )


def test_a_bare_folder_does_not_know_the_system(tmp_path):
    root = write_folder(tmp_path / "root", needs("libnuma.so.1") | {"etc/x": "", "usr/x": ""})
    assert len(problems(root, "linkage")) == 1
    [note] = report(root / "opt/venv", "--only", "linkage")["findings"]
    assert (note["severity"], "libnuma.so.1" in note["message"]) == ("note", True)


def test_a_library_is_found_through_the_loader_cache(tmp_path):
    root = write_folder(
        tmp_path / "root", needs("libx.so.1") | {"opt/x/libx.so.1": shared_library("libx.so.1")}
    )
    write_folder(root, {"etc/ld.so.conf": "/opt/x\n", "usr/x": ""})
    assert problems(root, "linkage")[0]["fix"] == "put /opt/x on LD_LIBRARY_PATH"
    # `ldconfig -r` takes root, so the cache is made for the folder's own path, and that path is linked.
    ldconfig = ["/sbin/ldconfig", "-X", "-f", "/dev/null", "-C", root / "etc/ld.so.cache", root / "opt/x"]
    subprocess.run(ldconfig, check=True, capture_output=True)
    write_folder(root, {f"{root}/opt": Link("/opt")})
    assert problems(root, "linkage") == []


def test_what_torch_preloads_is_found(tmp_path):
    extension = needs("libcudart.so.13", "libc10.so")
    assert problems(image(tmp_path, runtime(13), torch(), extension), "linkage") == []
    [error] = problems(image(tmp_path, runtime(13), extension), "linkage")
    assert error["fix"] == f"pip install torch; put {SITE}/nvidia/cu13/lib on LD_LIBRARY_PATH"


def test_a_module_that_needs_torch_imported_first_is_a_warning(tmp_path):
    mooncake = needs("libcudart.so.13", name="mooncake-transfer-engine-cuda13", path="mooncake/engine.so")
    assert problems(image(tmp_path, runtime(13), torch(), mooncake, env=ON_PATH), "linkage") == []
    [warning] = problems(image(tmp_path, runtime(13), torch(), mooncake), "linkage")
    assert (warning["severity"], "import mooncake.engine" in warning["message"]) == ("warning", True)


def test_a_package_can_preload_its_dependencies_libraries(tmp_path):
    ffi = package("ffi", "1.0", {"ffi/lib/libffi_core.so": shared_library("libffi_core.so")})
    assert problems(image(tmp_path, ffi, needs("libffi_core.so", requires=["FFI>=1"])), "linkage") == []
    assert len(problems(image(tmp_path, ffi, needs("libffi_core.so")), "linkage")) == 1


@pytest.mark.parametrize(
    ("harmless", "harmful"),
    [
        ("nvidia/nvshmem/lib/nvshmem_bootstrap_mpi.so.3", "nvidia/nvshmem/lib/libnvshmem_host.so.3"),
        ("k/ops.cpython-310-x86_64-linux-gnu.so", "k/ops.cpython-311-x86_64-linux-gnu.so"),
        ("k/addon_torch28-cuda.so", "k/addon_torch29-cuda.so"),
        ("k/cu12/ops.so", "k/cu12/alone.so"),
    ],
)
def test_plugins_and_modules_for_other_stacks_are_no_faults(tmp_path, harmless, harmful):
    def subject(path):
        files = {path: shared_library(None, ("libcudart.so.12",)), "k/cu13/ops.so": shared_library()}
        return image(tmp_path, runtime(13), torch(), package("k", "1.0", files))

    assert problems(subject(harmless), "linkage") == []
    assert [each["files"] for each in problems(subject(harmful), "linkage")] == [[f"{SITE}/{harmful}"]]


def test_a_torch_without_cuda_is_an_error(tmp_path):
    [error] = problems(image(tmp_path, torch(cuda=None)), "linkage")
    assert (error["severity"], error["message"]) == ("error", "torch 2.9.1 is a build without CUDA")


def test_a_file_for_another_cpu_is_an_error_unless_its_package_has_both(tmp_path):
    files = {"k/other.so": for_other_cpu(shared_library())}
    [error] = problems(image(tmp_path, package("k", "1.0", files)), "linkage")
    assert f"is for {OTHER_ARCH}" in error["message"]
    assert (
        problems(image(tmp_path, package("k", "1.0", files | {"k/own.so": shared_library()})), "linkage")
        == []
    )


@pytest.mark.parametrize(("tag", "errors"), [("cp310-abi3", 0), ("cp311-cp311", 0), ("cp310-cp310", 1)])
def test_a_wheel_for_another_python_is_an_error(tmp_path, tag, errors):
    assert len(problems(image(tmp_path, needs(tag=f"{tag}-linux_x86_64")), "linkage")) == errors


def test_copies_in_an_installers_cache_are_not_judged(tmp_path):
    library = shared_library(None, ("libcudart.so.12",))
    assert problems(image(tmp_path, runtime(13), {"/root/.cache/uv/a/e.so": library}), "linkage") == []
    assert len(problems(image(tmp_path, runtime(13), {"/opt/tool/e.so": library}), "linkage")) == 1


def test_libraries_that_are_links_out_of_the_folder_are_skipped_and_not_passed(tmp_path):
    files = needs("libcudart.so.12") | {f"{SITE}/engine/ext.so": Link(str(tmp_path / "cache/ext.so"))}
    venv = write_folder(tmp_path, files | {"cache/ext.so": shared_library()}) / "opt/venv"
    assert report(venv, "--only", "linkage,files")["checks"] == {"linkage": "skipped", "files": "passed"}


def test_a_truncated_library_is_an_error(tmp_path):
    [error] = problems(image(tmp_path, package("k", "1.0", {"k/a.so": shared_library()[:2000]})), "linkage")
    assert error["message"] == "k/a.so cannot be loaded: it is cut short"


def calling(symbol, *libraries):
    source = f"void {symbol}(void); void elsewhere(void); void f(void) {{ {symbol}(); elsewhere(); }}"
    return package("kernels", "1.0", {"kernels/ops.so": shared_library(None, libraries, source)})


def test_an_extension_for_another_torch_has_undefined_symbols(tmp_path):
    assert (
        problems(image(tmp_path, runtime(13), torch(), calling("_ZN3c103newEv", "libc10.so")), "symbols")
        == []
    )
    [error] = problems(
        image(tmp_path, runtime(13), torch(), calling("_ZN3c103oldEv", "libc10.so")), "symbols"
    )
    assert error["message"] == "kernels 1.0 needs _ZN3c103oldEv, which torch 2.9.1 does not define"


@pytest.mark.parametrize(("newest", "expected"), [("2_9_1", []), ("2_9_0", ["warning"])])
def test_modules_for_several_torches_need_one_for_this_torch(tmp_path, newest, expected):
    old = shared_library(None, ("libc10.so",), "void _ZN3c103oldEv(void); void f(void) { _ZN3c103oldEv(); }")
    files = {"mooncake/pg_2_8_0.so": old, f"mooncake/pg_{newest}.so": shared_library(None, ("libc10.so",))}
    subject = image(tmp_path, runtime(13), torch(), package("mooncake-transfer-engine-cuda13", "1", files))
    assert [each["severity"] for each in problems(subject, "symbols")] == expected


def test_the_copy_that_loads_is_the_one_that_counts(tmp_path):
    new = package(
        "nccl", "2.30", {"nccl/libnccl.so.2": shared_library("libnccl.so.2", source="int ncclNew;")}
    )
    files = (
        new | {"/opt/old/libnccl.so.2": shared_library("libnccl.so.2")} | calling("ncclNew", "libnccl.so.2")
    )
    assert problems(image(tmp_path, files, env={"LD_LIBRARY_PATH": f"{SITE}/nccl:/opt/old"}), "symbols") == []
    [error] = problems(image(tmp_path, files, env={"LD_LIBRARY_PATH": f"/opt/old:{SITE}/nccl"}), "symbols")
    assert "take /opt/old off the loader's path" in error["fix"]


def test_a_system_library_that_is_too_old(tmp_path):
    def libstdcxx(version):
        script = write_folder(tmp_path, {version: f"GLIBCXX_{version} {{ answer; }};"}) / version
        return shared_library("libstdc++.so.6", flags=(f"-Wl,--version-script={script}",))

    new = write_folder(tmp_path, {"new.so": libstdcxx("3.4.32")}) / "new.so"
    extension = shared_library(source="int answer(void); int f(void) { return answer(); }", flags=(str(new),))
    user = package("k", "1.0", {"k/a.so": extension})
    assert problems(image(tmp_path, {f"{SYSTEM}/libstdc++.so.6": new.read_bytes()}, user), "symbols") == []
    [error] = problems(image(tmp_path, {f"{SYSTEM}/libstdc++.so.6": libstdcxx("3.4.30")}, user), "symbols")
    assert error["message"].endswith("is too old for k: it lacks GLIBCXX_3.4.32")


def kernels(tmp_path, files, name="sglang-kernel"):
    libraries = {f"sgl_kernel/{path}": kernel_library(*codes) for path, codes in files.items()}
    return image(tmp_path, runtime(13), package(name, "1.0", libraries))


def test_a_kernel_library_needs_code_for_the_gpu(tmp_path):
    subject = kernels(tmp_path, {"ops.so": ("sm_90", "sm_100a")})
    assert problems(subject, "gpu-arch", "--gpu", GPUS[100]) == []
    [error] = problems(subject, "gpu-arch", "--gpu", GPUS[103].upper())
    assert (error["severity"], error["fix"]) == ("error", "install a build of sglang-kernel for sm_103")
    assert [each["severity"] for each in problems(subject, "gpu-arch")] == ["warning"]


def test_kernels_that_run_on_no_known_gpu_are_an_error_with_none_named(tmp_path):
    assert [each["severity"] for each in problems(kernels(tmp_path, {"a.so": ("sm_70",)}), "gpu-arch")] == [
        "error"
    ]


def test_alternatives_and_backends_for_one_gpu_are_no_faults(tmp_path):
    files = {"sm90/ops.so": ("sm_90a",), "sm100/ops.so": ("sm_100f",), "flash_ops.abi3.so": ("sm_90a",)}
    [note] = report(kernels(tmp_path, files), "--only", "gpu-arch", "--gpu", GPUS[103])["findings"]
    assert (note["severity"], note["files"]) == ("note", [f"{SITE}/sgl_kernel/flash_ops.abi3.so"])


@pytest.mark.parametrize(("second", "severity"), [("sm_100", "warning"), ("sm_90", "error")])
def test_outside_the_stack_only_a_package_with_no_code_at_all_is_an_error(tmp_path, second, severity):
    subject = kernels(tmp_path, {"a.so": ("sm_90",), "b.so": (second,)}, "extra")
    assert [each["severity"] for each in problems(subject, "gpu-arch", "--gpu", GPUS[100])] == [severity]


def test_a_gpu_needs_its_cpu_and_its_cuda(tmp_path):
    foreign = "gb300" if OTHER_ARCH == "arm64" else "b300"
    assert (
        f"needs {OTHER_ARCH}"
        in problems(image(tmp_path, runtime(13)), "gpu-arch", "--gpu", foreign)[0]["message"]
    )
    assert (
        "needs CUDA 12.9"
        in problems(image(tmp_path, runtime(12)), "gpu-arch", "--gpu", GPUS[103])[0]["message"]
    )
