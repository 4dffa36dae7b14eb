"""Made-up packages, which no rule or wording knows. Each error comes from really running their code."""

import subprocess
import sys
import zipfile

import pytest

from builder.tickets.diagnose import diagnose
from builder.tickets.paste.read import parse_paste
from tests.helpers.wheels import shared_library

LINUX = "py3-none-manylinux_2_28_x86_64"
VERSIONS = [f"1.{minor}" for minor in range(12)]


@pytest.fixture
def publish(index):
    """Publishes each version, with `before` until 1.6 and `after` from 1.7 on."""

    def add(name, before, after=None, versions=VERSIONS, **wheel):
        for number, version in enumerate(versions):
            files = after if after is not None and number >= 7 else before
            files = {f"{name}/__init__.py": files} if isinstance(files, str) else files
            index.add(name, version, files=files, **wheel)

    return add


@pytest.fixture
def failure(index, tmp_path):
    def run(code, **versions):
        site = tmp_path / "site-packages"
        for name, version in versions.items():
            zipfile.ZipFile(next(index.folder.glob(f"{name}-{version}-*"))).extractall(site)
        command = [sys.executable, "-S", "-c", code]
        done = subprocess.run(command, env={"PYTHONPATH": str(site)}, capture_output=True, text=True)
        assert done.returncode
        return done.stderr

    return run


@pytest.fixture
def cause(spec):
    def find(error, offline=False, **versions):
        listed = "".join(f"{name}=={version}\n" for name, version in versions.items())
        return diagnose(spec, parse_paste(listed + error, "ticket", spec), offline=offline).cause

    return find


CLASS = "class Base:\n    {}\nclass Tool(Base):\n    pass\n"
CHANGES = {
    "module": ("import parts.old", {"parts/__init__.py": "", "parts/old.py": ""}, ""),
    "name": ("from parts import old", "old = 1", ""),
    "module's attribute": ("import parts\nparts.old", "old = 1", ""),
    "inherited attribute": (
        "import parts\nparts.Tool().old",
        CLASS.format("old = 1"),
        CLASS.format("new = 1"),
    ),
    "keyword": ("import parts\nparts.run(old=1)", "def run(old): ...", "def run(new): ..."),
    "constructor's keyword": (
        "from parts import Tool\nTool(old=1)",
        "class Tool:\n    def __init__(self, old): ...",
        "class Tool:\n    def __init__(self, new): ...",
    ),
    "required argument": ("import parts\nparts.run(1)", "def run(a): ...", "def run(a, b): ..."),
    "surplus argument": ("import parts\nparts.run(1, 2)", "def run(a, b): ...", "def run(a): ..."),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_the_release_that_removed_it_is_found(publish, failure, cause, kind):
    use, before, after = CHANGES[kind]
    publish("parts", before, after)
    publish("app", use, versions=["2.0"], requires=["parts"])
    found = cause(failure("import app", app="2.0", parts="1.10"), app="2.0", parts="1.10")
    assert (found.sure, found.finding.packages) == ("certain", ("parts", "app"))
    assert "removed in 1.7" in found.finding.message
    assert found.finding.fix == "take parts<1.7: pip install parts==1.6"


def test_without_its_version_the_cause_is_likely_and_one_command_settles_it(publish, failure, cause):
    publish("parts", "", "new = 1")
    found = cause(failure("from parts import new", parts="1.2"))
    assert (found.sure, found.ask) == ("likely", "python -m pip show parts")
    assert "came with 1.7" in found.finding.message
    assert found.candidates[0] == "parts is older than 1.7"


def test_without_its_version_both_ends_of_a_names_life_are_candidates(publish, failure, cause):
    publish("parts", "", versions=["0.1", "0.2"])
    publish("parts", "old = 1", "")
    found = cause(failure("from parts import old", parts="0.1"))
    assert found.candidates[:2] == ("parts is 1.7 or later", "parts is older than 1.0")


def test_old_wheels_do_not_speak_for_a_package_that_now_publishes_source(publish, index, failure, cause):
    publish("parts", "old = 1", "")
    publish("app", "from parts import old", "")
    (index.folder / "app-3.0.tar.gz").write_bytes(b"")
    found = cause(failure("import app", app="1.0", parts="1.9"), parts="1.9")
    assert found.finding.fix == "take parts<1.7: pip install parts==1.6"


def test_a_fix_meets_the_requirements_on_both_sides(publish, index, failure, cause):
    publish("parts", "", "new = 1", requires=["base>=1.3"])
    publish("base", "")
    publish(
        "app",
        "from parts import new",
        versions=["2.0"],
        requires=["parts!=1.7", "base<1.9; platform_machine == 'x86_64'"],
    )
    found = cause(failure("import app", app="2.0", parts="1.2"), app="2.0", parts="1.2", base="1.0")
    assert found.finding.fix == "take parts>=1.7: pip install parts==1.8 base==1.8"


def test_a_way_out_that_a_requirement_forbids_is_not_advised(publish, failure, cause):
    publish("parts", "old = 1", "")
    publish("app", "from parts import old", "", requires=["parts>=1.8"])
    found = cause(failure("import app", app="1.0", parts="1.9"), app="1.0", parts="1.9")
    assert found.finding.fix == "take app>=1.7: pip install app==1.7"


def test_a_caller_that_requires_the_failing_version_may_have_a_bug(publish, failure, cause):
    publish("parts", "old = 1", "")
    publish("app", "from parts import old", versions=["2.0"], requires=["parts>=1.8"])
    found = cause(failure("import app", app="2.0", parts="1.9"), app="2.0", parts="1.9")
    assert (found.sure, found.candidates[1], "pip install" in found.finding.fix) == (
        "likely",
        "a bug in app",
        False,
    )


def test_a_name_that_the_users_own_module_lacks_gets_no_cause(cause):
    assert cause("ImportError: cannot import name 'load' from 'helpers' (/app/helpers.py)") is None


def test_a_fix_is_not_what_is_there_already(spec):
    text = "apache-tvm-ffi==0.1.9\nRuntimeError: Global Function `a.b` is already registered"
    found = diagnose(spec, parse_paste(text, "ticket", spec), offline=True).cause
    assert (found.sure, found.finding.fix.startswith("apache-tvm-ffi 0.1.9 is there already")) == (
        "likely",
        True,
    )


def test_a_version_whose_wheel_has_the_name_is_not_blamed_for_its_age(publish, failure, cause):
    publish("parts", "", "new = 1")
    found = cause(failure("from parts import new", parts="1.2"), parts="1.9")
    assert (found.sure, found.finding.fix) == ("likely", "pip install --force-reinstall --no-deps parts==1.9")


def test_a_value_that_two_packages_register(publish, failure, cause):
    registry = "NAMES = [{}]\ndef add(name):\n    if name in NAMES:\n        raise ValueError(repr(name))"
    publish("parts", registry.format(""), registry.format('"blue"'))
    publish("app", 'import parts\nparts.add("blue")', "")
    found = cause(failure("import app", app="1.1", parts="1.8"), app="1.1", parts="1.8")
    assert (found.sure, found.finding.packages) == ("certain", ("parts", "app"))
    assert (
        found.finding.fix == "take parts<1.7: pip install parts==1.6. Or take app>=1.7: pip install app==1.7"
    )


def test_a_class_that_is_newer_than_the_code_that_meets_it(publish, index, failure, cause):
    publish("parts", "class Item:\n    path = 1\nall = Item()", "class Group: ...\nall = Group()")
    publish("app", "import parts\nparts.all.path", versions=["2.0"], requires=["parts"])
    error = failure("import app", app="2.0", parts="1.8")
    assert cause(error, app="2.0", parts="1.8") is None
    index.details["parts-1.7-py3-none-any.whl"] = {"upload-time": "2021-01-01T00:00:00Z"}
    found = cause(error, app="2.0", parts="1.8")
    assert (found.sure, found.finding.fix) == ("likely", "take parts<1.7: pip install parts==1.6")


@pytest.mark.parametrize("call", ["Tool().old", "Tool().typo", "parts.Other().typo", "parts.run(typo=1)"])
def test_a_packages_own_bug_gets_no_cause(publish, failure, cause, call):
    main = f"\ndef main():\n    {call}"
    publish("parts", "class Other: ...\ndef run(): ...")
    publish(
        "app",
        "import parts\n" + CLASS.format("old = 1") + main,
        "import parts\n" + CLASS.format("pass") + main,
    )
    assert cause(failure("import app; app.main()", app="1.9", parts="1.9"), app="1.9", parts="1.9") is None


def test_offline_it_says_that_the_wheels_were_not_asked(publish, failure, spec):
    publish("parts", "", "new = 1")
    paste = parse_paste("parts==1.2\n" + failure("from parts import new", parts="1.2"), "ticket", spec)
    diagnosis = diagnose(spec, paste, offline=True)
    assert diagnosis.cause.sure == "likely"
    assert any("releases of parts could not be read" in each.message for each in diagnosis.findings)


def test_a_pure_wheel_is_not_blamed_for_the_binary_that_it_loads(publish, failure, cause):
    old, new = ({"codec/core.so": shared_library(needed=(f"libnvrtc.so.{major}",))} for major in (12, 13))
    publish("codec", old, new, tag=LINUX)
    publish("app", "import ctypes\nctypes.CDLL(__path__[0] + '/../codec/core.so')", versions=["2.0"])
    error = failure("import app", app="2.0", codec="1.9")
    if "libnvrtc.so.13" not in error:
        pytest.skip("this machine has the library")
    found = cause(error, app="2.0", codec="1.9", torch="2.9.1+cu128")
    assert found.finding.message == "codec 1.9 is a CUDA 13 build, in a CUDA 12.8 environment"
    assert (found.sure, found.finding.fix.endswith("pip install codec==1.6")) == ("certain", True)
    assert cause(error, app="2.0", torch="2.9.1+cu128").finding.packages == ()


def test_the_release_that_brought_a_symbol_is_found(publish, failure, cause):
    old, new = (
        {"comm/libcomm.so.2": shared_library("libcomm.so.2", source=f"int {name}(void) {{ return 0; }}")}
        for name in ("commOld", "commShrink")
    )
    publish("comm", old, new, tag=LINUX)
    user = shared_library(source="int commShrink(void); void *call = commShrink;")
    load = "import ctypes\nctypes.CDLL(__path__[0] + '/ops.so')"
    publish("app", {"app/__init__.py": load, "app/ops.so": user}, versions=["2.0"], tag=LINUX)
    found = cause(failure("import app", app="2.0"), app="2.0", comm="1.3")
    assert (found.sure, found.finding.fix) == ("certain", "take comm>=1.7: pip install comm==1.7")


@pytest.mark.parametrize(
    ("toolkit", "fix"), [("12.6", "of 12.7 or later"), ("12.8", "an older nvcc is used")]
)
def test_the_first_toolkit_for_an_architecture_is_read_from_ptxas(publish, cause, toolkit, fix):
    old, new = ({"bin/ptxas": names} for names in (b"sm_90\0", b"sm_90\0sm_95f\0"))
    publish("nvidia-cuda-nvcc-cu12", old, new, versions=[f"12.{minor}.1" for minor in range(10)], tag=LINUX)
    found = cause(f"NVCC: {toolkit}\nnvcc fatal   : Unsupported gpu architecture 'compute_95f'")
    assert fix in found.finding.fix
