"""`gpubake check` itself: its options, its output, waivers and cached results."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from builder.checks.check import RESULTS, check
from builder.checks.options import CheckOptions
from builder.checks.report import junit
from builder.spec.checks import CHECKS
from builder.spec.load import packaged_constraints
from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.subjects import (
    ARCH,
    SITE,
    image,
    own_results,  # noqa: F401
    package,
    problems,
    report,
    runtime,
    write_folder,
)
from tests.helpers.wheels import shared_library


@pytest.fixture
def files():
    return runtime(13) | package(
        "engine", "1.0", {"engine/<b>\x1b[31m.so": shared_library(None, ("libcudart.so.12",))}
    )


@pytest.fixture
def broken(tmp_path, files):
    return image(tmp_path, files)


@pytest.fixture
def project(tmp_path):
    shutil.copytree(
        packaged_constraints(), tmp_path / "project/constraints", ignore=shutil.ignore_patterns("locks")
    )
    return tmp_path / "project"


def add_waiver(project, keys, expires="2999-01-01"):
    with (project / "constraints/checks.toml").open("a") as file:
        file.write(
            f'\n[[checks.waivers]]\ncheck = "linkage"\nreason = "unused"\nexpires = {expires}\n{keys}\n'
        )


def test_the_terminal_shows_findings_a_table_and_the_inferred_target(broken):
    result = gpubake("check", broken, "--static")
    assert result.exit_code == 1
    assert result.stdout.startswith("error [linkage] engine 1.0 needs libcudart.so.12")
    assert "engine/<b>\\x1b[31m.so" in result.stdout
    assert "  linkage   error    1 error\n" in result.stdout
    assert f"target: {ARCH} / CUDA 13.0 / Python 3.11, inferred from its contents" in result.stdout


def test_what_needs_a_container_is_skipped_in_a_folder(tmp_path):
    result = gpubake("check", write_folder(tmp_path / "x", runtime(13)), "--json", "--gpus")
    checks = json.loads(result.stdout)["checks"]
    assert (result.exit_code, tuple(checks)) == (0, CHECKS)
    skipped = [name for name, outcome in checks.items() if outcome == "skipped"]
    assert skipped == ["lock", "imports", "jit", "caches", "user", "driver", "serve", "recipe"]


def test_junit_and_markdown(tmp_path, broken):
    result = gpubake("check", broken, "--static", "--junit", tmp_path / "out/a.xml", "--markdown", "-")
    suite = ElementTree.parse(tmp_path / "out/a.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == [str(len(CHECKS)), "1", "6"]
    assert "libcudart.so.12" in suite.find("testcase[@name='linkage']/failure").get("message")
    assert "| linkage | error |" in result.stdout
    assert r"engine/\<b\>" in result.stdout


def test_only_narrows_the_checks(broken):
    assert report(broken, "--only", "Files, cudart")["checks"] == {"cudart": "passed", "files": "passed"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "linkge"], "did you mean linkage?"),
        (["--gpu", "gb30"], "did you mean gb300?"),
        (["--driver", "new"], "not a driver version"),
        (["--cuda", "9"], "unknown CUDA version"),
        (["--json", "--junit", "-"], "only one of"),
    ],
)
def test_bad_options_exit_2(broken, options, message):
    result = gpubake("check", broken, "--static", *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("keys", "waived"),
    [
        ('package = "Engine"', True),
        ('files = "engine/*"', True),
        ('message = "libcudart.so.12"', True),
        ('package = "other"', False),
        ('package = "engine"\nfiles = "other/*"', False),
        ('package = "engine"\nwhen = { cuda = "12.9" }', False),
    ],
)
def test_a_waiver_turns_its_finding_into_a_note(broken, project, keys, waived):
    add_waiver(project, keys)
    [finding] = report(broken, "--only", "linkage", project=project)["findings"]
    assert finding["severity"] == ("note" if waived else "error")
    assert finding["message"].endswith("(error waived until 2999-01-01: unused)") == waived


def test_a_waiver_expires(broken, project):
    add_waiver(project, 'package = "engine"', expires="2001-01-01")
    assert "its waiver expired on 2001-01-01" in problems(broken, "linkage", project=project)[0]["message"]


def test_a_waiver_for_a_whole_check_is_refused(broken, project):
    add_waiver(project, "")
    result = gpubake("-C", project, "check", broken)
    assert (result.exit_code, "constraints/checks.toml:" in result.stderr) == (2, True)


def test_a_result_is_cached_until_the_question_or_the_constraints_change(tmp_path, broken, project):
    def run(*options):
        result = gpubake("-C", project, "check", broken, "--static", *options)
        assert result.exit_code == 1
        return "Reading the files" not in result.stderr, result

    first, second = run(), run()
    assert (first[0], second[0]) == (False, True)
    assert second[1].stdout == first[1].stdout[:-1] + " (cached)\n"
    assert not run("--fresh")[0]
    assert not run("--driver", "580")[0]
    add_waiver(project, 'package = "other"')
    assert not run()[0]
    for path in RESULTS.folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b'"error"', b'"note"'))
    assert "is damaged" in run()[1].stderr
    assert run()[0]


def test_nothing_is_cached_for_a_folder(tmp_path):
    folder = write_folder(tmp_path / "x", runtime(13))
    assert report(folder)["ok"]
    assert not report(write_folder(folder, runtime(12)))["ok"]


PACKAGED = Project(packaged_constraints().parent)
INFO = f"{SITE}/engine-1.0.dist-info"
READ_AS_TEXT = [
    *(f"{INFO}/{name}" for name in ("METADATA", "RECORD", "WHEEL", "direct_url.json")),
    f"{SITE}/torch/version.py",
    "/var/lib/dpkg/status",
    "/etc/ld.so.conf",
]
PUNCTUATION = ["\n", "\r", "\0", ",", ",,", '"', "../", "/", "-", "\xff", "[]", "{}", '{"url": 1}']
VALUES = ["1.0", "99", "cp3", "sha256=", "engine/ext.so", "x; extra ==", "cuda = '", "cuda = '\u0663.\u0663"]
NAMES = [f"Name: {name}\n" for name in ("engine", "torch", "sglang", "nvidia-cuda-runtime")]
FRAGMENTS = [*PUNCTUATION, *VALUES, *NAMES, "Version: ", "Requires-Dist: ", "Tag: "]


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@example({f"{SITE}/torch/version.py": "cuda = '\u0663.\u0663'"})
@given(st.dictionaries(st.sampled_from(READ_AS_TEXT), st.lists(st.sampled_from(FRAGMENTS)).map("".join)))
@pytest.mark.slow
def test_garbled_metadata_still_gives_a_report(tmp_path, garbled):
    engine = package("engine", "1.0", {"engine/ext.so": shared_library(None, ("libcudart.so.12",))})
    found = check(
        PACKAGED.spec, str(image(tmp_path, runtime(13), engine | garbled)), CheckOptions(depth="static")
    )
    assert found.checks == CHECKS
    assert ElementTree.fromstring(junit(found)).find("testsuite").get("tests") == str(len(CHECKS))
