"""Programs that call a library's entry points, and imports on a simulated GPU."""

import pytest

from tests.helpers.live import only

pytestmark = pytest.mark.engine

GPU = "import os, torch; torch.cuda.is_available = lambda: True; torch.sm = os.environ['GPUBAKE_SM']"


def kernels(**programs):
    return {"kernels": {name: {"package": "tinydep", **each} for name, each in programs.items()}}


@pytest.mark.parametrize(
    "code", ["from tinydep import moved", "import tinydep.moved", "import torch; torch.cuda.is_available(1)"]
)
@pytest.mark.slow
def test_an_entry_point_that_has_gone_is_a_finding(sample, code):
    (finding,) = sample.check("jit", smoke=kernels(tiny={"code": code}))
    assert finding.severity == "warning"
    assert finding.message.startswith("an entry point that tiny calls is gone from tinydep 1.0: ")


def test_a_compilers_own_error_is_found_inside_the_librarys_traceback(sample):
    library = """
def build():
    raise RuntimeError("ninja failed\\nhash.cpp:5:10: fatal error: openssl/sha.h: No such file or directory")
def load():
    try: build()
    except RuntimeError as error: raise ImportError("Failed to load the extension") from error
"""
    image = sample.changed(files={"builds.py": library})
    finding = only(image.check("jit", smoke=kernels(tiny={"code": "import builds; builds.load()"})))
    assert finding.message.endswith("sm_90: fatal error: openssl/sha.h: No such file or directory")
    assert finding.fix == "add libssl-dev to `packages` under [image]"


@pytest.mark.slow
def test_programs_that_share_a_process_take_turns_and_a_fault_is_only_its_own(sample):
    def sharing(**codes):
        return kernels(**{name: {"code": code, "shares_process": True} for name, code in codes.items()})

    sets, needs = "import tinydep; tinydep.mark = 1", "import tinydep; assert hasattr(tinydep, 'mark')"
    assert sample.check("jit", smoke=sharing(sets=sets, needs=needs)) == []
    smoke = sharing(crashes="import os; os.abort()", fine="pass", raises="raise OSError('no luck')")
    messages = [finding.message for finding in sample.check("jit", smoke=smoke)]
    assert [each.split()[0] for each in messages] == ["crashes", "raises"] and "no luck" in messages[1]


@pytest.mark.slow
def test_a_shared_process_still_shows_which_kernel_is_compiled_again(sample):
    write = "import pathlib; path = pathlib.Path('/root/.cache/{}.so'); {}path.write_text('x'); print(path)"
    codes = {"kept": write.format("kept", "path.exists() or "), "lost": write.format("lost", "")}
    smoke = kernels(**{name: {"code": code, "shares_process": True} for name, code in codes.items()})
    assert "the kernel that lost compiled" in only(sample.check("caches", smoke=smoke)).message


def test_programs_are_chosen_by_version_sm_and_depth(sample):
    def said(slow=True, **program):
        smoke = kernels(tiny={"code": "raise SystemExit('it ran')", **program})
        found = sample.check("jit", smoke=smoke, slow=slow)
        return [(f.severity, f.message) for f in found if "nothing was compiled" not in f.message]

    ran = [("error", "tiny cannot compile a kernel for sm_90: it ran")]
    assert said(versions=">=1,<2", sm=[90], slow=False) == ran
    assert said(versions=">=2") == [
        ("skipped", "no entry point is known for tinydep 1.0, so it compiled nothing")
    ]
    assert said(sm=100) == [("note", "tinydep has no kernels for sm_90")]
    slow = kernels(quick={"code": ""}, long={"code": "raise SystemExit('it ran')", "slow": True})
    (left,) = sample.check("jit", smoke=slow, slow=False)
    assert (left.severity, left.message.rpartition(": ")[2]) == ("note", "long")
    assert only(sample.check("jit", smoke=slow)).message.startswith("long cannot compile")


@pytest.mark.slow
def test_a_library_that_finds_gpus_in_its_own_way_adds_to_the_simulation(sample):
    image = sample.changed(files={"sglang/layers.py": "import torch; assert torch.platform == 'cuda'"})
    smoke = {"simulated_gpu": GPU, "gpu_imports": {"sglang": ("sglang.layers",)}}
    extras = {"own": "torch.platform = 'cuda' if torch.cuda.is_available() else 'cpu'"}
    assert image.check("imports", smoke=smoke | {"simulated_gpu_extras": extras}) == []


def test_an_import_that_fails_only_on_the_targets_gpu(sample):
    branch = "import torch\nif torch.cuda.is_available() and torch.sm == '100': import blackwell_only"
    image = sample.changed(files={"sglang/layers.py": branch})
    smoke = {"simulated_gpu": GPU, "gpu_imports": {"sglang": ("sglang.layers",)}}
    assert image.check("imports", smoke=smoke) == []
    b200 = sample.lock.target.model_copy(update={"gpu": "b200"})
    finding = only(image.check("imports", smoke=smoke, target=b200))
    assert finding.message.startswith("on a simulated b200, import sglang.layers fails: ModuleNotFoundError")
    assert finding.fix == "install the package that has the module blackwell_only"


@pytest.mark.slow
def test_a_whole_package_is_imported_by_the_slow_check_alone(sample):
    models = {
        "sglang/models/__init__.py": "",
        "sglang/models/fine.py": "",
        "sglang/models/rare.py": "import x",
    }
    image = sample.changed(files=models)
    smoke = {"simulated_gpu": GPU, "gpu_imports": {"sglang": ("sglang.models.*",)}}
    assert image.check("imports", smoke=smoke, slow=False) == []
    (finding,) = image.check("imports", smoke=smoke)
    assert (finding.severity, "import sglang.models.rare fails" in finding.message) == ("warning", True)


@pytest.mark.slow
def test_a_gpu_that_cannot_be_simulated_is_not_a_pass(sample):
    smoke = {"simulated_gpu": "import absent", "gpu_imports": {"sglang": ("sglang",)}}
    assert "no GPU could be simulated" in only(sample.check("imports", smoke=smoke), "skipped").message
