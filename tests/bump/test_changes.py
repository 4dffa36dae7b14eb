"""Defaults, variables and companions, between two releases."""

import json

import pytest

from builder.bump.defaults import ChangedDefault
from tests.helpers.cli import gpubake
from tests.helpers.releases import NEW, OLD
from tests.helpers.wheels import make_wheel

SERVE = "python3 -m sglang.launch_server --tp 2"


@pytest.fixture
def diff(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index.add("sglang", "0.5.20", files=OLD)
    index.add("sglang", "0.5.21", files=NEW)

    def run(recipe=None, sides=("sglang==0.5.20", "sglang==0.5.21")):
        (tmp_path / "run.sh").write_text(recipe or "")
        result = gpubake("diff", *sides, *(["--recipe", "run.sh"] if recipe else []), "--json")
        answer = json.loads(result.stdout)
        assert result.exit_code == any(each["severity"] == "error" for each in answer["findings"])
        return answer

    return run


def test_changed_defaults_need_no_recipe(diff):
    answer = diff()
    assert [
        (each["name"], each["before"], each["after"], each["computed"]) for each in answer["defaults"]
    ] == [
        ("--interval", 0, None, "after"),
        ("--threshold", 0.0, 1.0, None),
        ("SGLANG_ADMIN_KEY", None, "(hidden)", None),
        ("SGLANG_ROWS", "8192", "0", None),
        ("SGLANG_SCATTER", False, None, "after"),
        ("SGLANG_TREE_BACKEND", "python", "rust", None),
    ]
    assert answer["fallbacks"] == ["--ratio"]
    assert answer["modules_gone"] == {"sglang.srt.fusion": "sglang.srt.layers.fusion"}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("SGLANG_DOOR", "hunter", False),
        ("SGLANG_DOOR", "7391739", False),
        ("SGLANG_PASSWORD", "7391", False),
        ("SGLANG_SECRET_PATH", "hunter", False),
        ("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "rust", True),
        ("--kv-layout", "hunter2Xq9Zk4Lm8Pw", False),
        ("--kv-layout", "shared", True),
        ("--master-addr", "127.0.0.1", True),
    ],
)
def test_a_default_in_text_is_shown_only_if_known_to_be_harmless(name, value, shown):
    assert ChangedDefault(name, None, value).shown("after") == (value if shown else "(hidden)")


def test_a_wheel_is_a_side(diff, tmp_path):
    wheel = make_wheel(tmp_path, "sglang", "0.0.0.dev1", files=NEW)
    assert diff(sides=("sglang==0.5.20", wheel))["defaults"] == diff()["defaults"]
    assert "no wheel of sglang 9.9" in gpubake("diff", "sglang==9.9", wheel).stderr


def test_defaults_that_cannot_be_read_are_said_to_be_skipped(diff, tmp_path):
    (tmp_path / "freeze.txt").write_text("sglang==0.5.99\n")
    (finding,) = diff(sides=("sglang==0.5.20", "freeze.txt"))["findings"]
    assert (finding["severity"], finding["check"]) == ("skipped", "defaults")


def test_a_default_is_marked_where_any_server_leaves_it_unset(diff):
    answer = diff(
        f"export SGLANG_TREE_BACKEND=python\n{SERVE} --threshold 0 --interval 1\n{SERVE} --thresh 0\n"
    )
    unset = {each["name"] for each in answer["defaults"] if each["unset_in"] == ["run.sh"]}
    assert unset == {"--interval", "SGLANG_ADMIN_KEY", "SGLANG_ROWS", "SGLANG_SCATTER"}
    (finding,) = answer["findings"]
    assert finding["message"].startswith("run.sh:2: --threshold may have a new meaning")
    assert finding["why"] == "before: 0 turns it off.\nafter: 1 turns it off."


@pytest.mark.parametrize(
    ("setting", "severity", "message", "advice"),
    [
        ("SGLANG_SKIP_MEMORY=1", "warning", "is renamed to SGLANG_CHECK_MEMORY", "set SGLANG_CHECK_MEMORY=0"),
        ("SGLANG_SKIP_MEMORY=0", "warning", "is renamed to SGLANG_CHECK_MEMORY", "set SGLANG_CHECK_MEMORY=1"),
        ("SGLANG_SKIP_MEMORY=$X", "error", "is renamed to", "set SGLANG_CHECK_MEMORY in its place"),
        ("SGLANG_OLD_FUSE=0", "warning", "is renamed to SGLANG_FUSE", "set SGLANG_FUSE=0"),
        ("SGLANG_OLD_FUSE=0 SGLANG_FUSE=0", "warning", "is renamed to", "take it out"),
        ("SGLANG_OLD_FUSE=0 SGLANG_FUSE=1", "error", "is renamed to", "in its place"),
        ("SGLANG_V2=1", "warning", "is gone from", "read it only to warn: SGLANG_V2 is always on."),
        ("SGLANG_SPLIT=1", "warning", "is gone from", "0.5.20 read it"),
        ("SGLANG_IDLE=1", "warning", "but never read", "did not read it either"),
        ("SGLANG_COMPILER=1", "warning", "but never read", "it reads SGL_COMPILER"),
        ("SGLANG_MASK=1", "error", "is refused at start", "Use --mask."),
        ("SGLANG_DISABLE_FAST_PATH_FOR_LONG_PROMPTS=1", "warning", "does nothing in", "the opposite sense"),
        ("SGLANG_TREE_BACKENDD=1", "warning", "does nothing in", "it reads SGLANG_TREE_BACKEND;"),
    ],
)
def test_what_becomes_of_a_variable(diff, setting, severity, message, advice):
    (finding,) = diff(f"{setting} {SERVE}")["findings"]
    assert finding["severity"] == severity
    assert message in finding["message"]
    assert advice in finding["why"] + finding["fix"]


def test_a_name_that_still_works_is_deprecated_and_the_old_prefix_is_fine(diff):
    (finding,) = diff(f"SGLANG_SKIP_MEMORY=1 SGL_TREE_BACKEND=x {SERVE}", ("sglang==0.5.20",) * 2)["findings"]
    assert (finding["severity"], finding["message"].split()[1:4]) == (
        "warning",
        ["SGLANG_SKIP_MEMORY", "is", "deprecated"],
    )


def guarded(statement, handler="pass", error="ImportError"):
    return f"try:\n    {statement}\nexcept {error}:\n    {handler}\n"


LATE, NEVER = "from sglang.srt.hooks import late", "import sglang.srt.never"


@pytest.mark.parametrize(
    ("code", "severity"),
    [
        ("from sglang.srt.hooks import early\nfrom sglang.srt import hooks", None),
        (LATE, "error"),
        (NEVER, "error"),
        (f"def run():\n    {LATE}", "error"),
        (f"if TYPE_CHECKING:\n    {LATE}", None),
        (guarded(LATE), "warning"),
        (guarded(NEVER), "note"),
        (guarded(LATE, "raise"), "error"),
        (guarded(LATE, error="ModuleNotFoundError"), "error"),
        (guarded(LATE, error="KeyError"), "error"),
        (guarded("import sglang.srt.layers.fusion", "import sglang.srt.fusion"), None),
        (guarded("import sglang.srt.fusion", "import sglang.srt.layers.fusion"), None),
        (guarded("import sglang.srt.fusion", NEVER), "error"),
    ],
)
def test_the_imports_of_a_companion(diff, index, code, severity):
    index.add(
        "ai-dynamo", "1.4", files={"dynamo/sglang/args.py": code, "dynamo/sglang/tests/test_a.py": NEVER}
    )
    findings = diff("pip install ai-dynamo==1.4\npython3 -m dynamo.sglang --tp 2")["findings"]
    assert [each["severity"] for each in findings] == [severity] * bool(severity)


def test_the_nearest_version_that_fits_is_named(diff, index):
    for version, code in {"1.3": "", "1.4": LATE, "1.5": NEVER, "1.6.dev1": "", "1.6": "", "1.7": ""}.items():
        index.add("ai-dynamo", version, files={"dynamo/sglang/args.py": code})
    (finding,) = diff(f"pip install ai-dynamo==1.4\n{SERVE}")["findings"]
    assert (
        finding["message"]
        == "run.sh:1: ai-dynamo 1.4 imports sglang.srt.hooks.late, which sglang 0.5.21 lacks"
    )
    assert finding["fix"] == "use ai-dynamo 1.6, the nearest version that fits"


def test_the_dynamo_rule_follows_the_source_and_not_its_version(diff, index, tmp_path):
    args = NEW["sglang/srt/server_args.py"].replace("    ratio:", "    attn_dp_size:")
    nightly = make_wheel(tmp_path, "sglang", "0.0.0.dev1", files=NEW | {"sglang/srt/server_args.py": args})
    for version in ("1.6.0.dev20260930", "1.6.0.dev20261014"):
        index.add("ai-dynamo", version)
    (finding,) = diff(f"pip install ai-dynamo==1.6.0.dev20260930\n{SERVE}", ("sglang==0.5.21", nightly))[
        "findings"
    ]
    assert (finding["severity"], finding["rule"]) == ("error", "dynamo-dp-ranks")
    assert "1.6.0.dev20261014" in finding["fix"]


@pytest.mark.parametrize(
    "line", ["python3 patch.py", "python3 -c 'from sglang.srt import fusion'", "python3 -m sglang.srt.fusion"]
)
def test_a_script_in_the_recipe_is_a_companion(diff, tmp_path, line):
    (tmp_path / "patch.py").write_text("from sglang.srt.fusion import fuse\n")
    (finding,) = diff(f"{line}\n{SERVE}")["findings"]
    assert (finding["severity"], finding["fix"]) == (
        "error",
        "sglang.srt.fusion moved to sglang.srt.layers.fusion",
    )


def test_vllm_declares_its_variables_in_another_way(diff, index):
    parser = "def make_arg_parser(parser):\n    parser.add_argument('--port', type=int, default=8000)\n"
    envs = "import os\nremoved_environment_variables = {}\nenvironment_variables = {{{}}}\n"
    for version, removed, default in (("1", "{}", 0), ("2", "{'VLLM_OLD': 'Use a flag.'}", 1)):
        getter = f"'VLLM_FAST': lambda: bool(int(os.getenv('VLLM_FAST', '{default}')))"
        files = {"vllm/envs.py": envs.format(removed, getter), "vllm/entrypoints/common/cli_args.py": parser}
        index.add("vllm", version, files=files)
    answer = diff("VLLM_OLD=1 VLLM_FAST=1 vllm serve m --port 1", ("vllm==1", "vllm==2"))
    assert [(each["name"], each["before"], each["after"]) for each in answer["defaults"]] == [
        ("VLLM_FAST", False, True)
    ]
    assert [each["message"] for each in answer["findings"]] == [
        "run.sh:1: VLLM_OLD is refused at start by vllm 2",
        "run.sh:1: VLLM_FAST is declared in vllm 2, but never read",
    ]


def test_dynamos_own_flags_are_not_the_servers(diff, index):
    files = {
        "dynamo/sglang/args.py": "from dynamo.common.runtime import add\nparser.add_argument('--rejoin')",
        "dynamo/common/runtime.py": "add(flag_name='--discovery')",
        "dynamo/frontend/main.py": "parser.add_argument('--router-mode')",
    }
    index.add("ai-dynamo", "1.6", files=files)
    command = "python3 -m dynamo.sglang --rejoin 1 --discovery file --router-mode kv"
    (finding,) = diff(f"pip install ai-dynamo==1.6\n{command}")["findings"]
    assert finding["message"] == "run.sh:2: --router-mode is unknown to sglang 0.5.21"


def test_a_variable_that_only_one_branch_unsets_may_still_have_a_value(diff):
    assert diff('if [ "$A" ]; then unset TP; fi\nsglang serve m --tp $TP')["findings"] == []
