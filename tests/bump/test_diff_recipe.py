import json
import shutil

import pytest

from tests.helpers.cli import gpubake

OLD = {
    "sglang/srt/server_args.py": """
class ServerArgs:
    def add_cli_args(parser):
        parser.add_argument("--tensor-parallel-size", "--tp-size", type=int)
        parser.add_argument("--enable-dp-attention", action="store_true")
        parser.add_argument("--graph-size", type=int)
        parser.add_argument("--old-flag")
        parser.add_argument("--attention", choices=["nsa_v1", "triton"])
""",
    "sglang/srt/run.py": 'os.getenv("SGLANG_KEPT"), os.getenv("SGLANG_SPLIT"), os.getenv("SGLANG_OLD_TREE")',
}
NEW = {
    "sglang/srt/server_args.py": """
import argparse
from .choices import ATTENTION

class ServerArgs:
    def add_cli_args(parser):
        parser.add_argument("--enable-dp-attention", action="store_true", help="Deprecated: see --attn-dp.")
        parser.add_argument("--overlap", action=argparse.BooleanOptionalAction)
        parser.add_argument("--tp-size", "--tensor-parallel-size", type=int)
        parser.add_argument("--attention", choices=ATTENTION)
        for name in ("graph_size_decode", "graph_size_prefill", "model_overrides"):
            parser.add_argument("--" + name.replace("_", "-"))
""",
    "sglang/srt/choices.py": 'ATTENTION = ["dsa_v1", "triton"]',
    "sglang/srt/run.py": """
# "SGLANG_SPLIT" was taken out.
def run():
    "SGLANG_SPLIT is no more."
    if "SGLANG_OLD_TREE" in os.environ:
        logger.warning("Unset SGLANG_OLD_TREE.")
    os.environ["SGLANG_SPLIT"] = "1"
    return os.getenv("SGLANG_KEPT"), os.getenv("SGLANG_SPLIT_MORE")
""",
    "sglang/jit/kernel.cuh": 'getenv("SGLANG_NATIVE")',
}
YAML = """\
dynamo:
  version: 1.10
backend:
  prefill_environment: &shared
    SGLANG_SPLIT: "1"
    SGLANG_KEPT: "1"
    # SGLANG_COMMENTED: "1"
    NCCL_DEBUG: INFO
  decode_environment:
    <<: *shared
    SGL_KEPT: "1"
    SGLANG_OLD_TREE: "1"
    SGLANG_NATIVE: "1"
  sglang_config:
    prefill:
      tp: 4
      enable-dp-attention: true
      graph_size: 8
      model-overrides: {not-a-flag: 1}
    decode:
      old-flag: true
"""

NO_SERVER = ("error", "1: no server command was found")


@pytest.fixture
def bump(index, tmp_path):
    index.add("sglang", "0.5.21", files=OLD)
    index.add("sglang", "0.5.22", files=NEW)
    for version in ("1.5.0", "1.10"):
        index.add("ai-dynamo", version)
    for version in ("0.5.21", "0.5.22"):
        (tmp_path / version).write_text(f"sglang=={version}\n")

    def run(name, text, after=tmp_path / "0.5.22"):
        (tmp_path / name).write_text(text, newline="")
        result = gpubake(
            "-C", tmp_path, "diff", tmp_path / "0.5.21", after, "--recipe", tmp_path / name, "--json"
        )
        if result.exit_code > 1:
            return result.stderr
        answer = json.loads(result.stdout)
        found = [
            (f["severity"], f["message"].removeprefix(f"{tmp_path / name}:")) for f in answer["findings"]
        ]
        assert result.exit_code == any(severity == "error" for severity, _ in found)
        return found, {each["name"]: each["remark"] for each in answer["recipe"]["passed"]}

    return run


@pytest.mark.parametrize("saved", [YAML, "\ufeff" + YAML.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_yaml_recipe(bump, saved):
    findings, passed = bump("recipe.yaml", saved)
    assert findings == [
        ("warning", "17: --enable-dp-attention is deprecated in sglang 0.5.22"),
        ("error", "18: --graph-size is ambiguous in sglang 0.5.22"),
        ("error", "21: --old-flag is gone from sglang 0.5.22"),
        ("warning", "5: SGLANG_SPLIT is gone from sglang 0.5.22"),
        ("warning", "12: SGLANG_OLD_TREE does nothing in sglang 0.5.22, which only warns of it"),
    ]
    assert passed == {
        "--tp": "short for --tp-size",
        "--model-overrides": "",
        "SGLANG_KEPT": "",
        "SGL_KEPT": "",
        "SGLANG_NATIVE": "",
        "ai-dynamo 1.10": "no rule is against it",
    }


def test_a_shell_recipe(bump):
    script = """\
pip install --quiet 'ai-dynamo[sglang]==1.5.0'
SGLANG_PORT=3000
ARGS=(
  --old-flag
)
ARGS+=(--no-overlap)
docker run --gpus all -e SGLANG_SPLIT=1 image python3 -m sglang.launch_server \\
  --tp-size=$(nproc --all) "${ARGS[@]}" --dyn-parser x > log-$SGLANG_PORT 2>&1 &  # --commented
python3 -m sglang.bench_serving --num-prompts 5
"""
    findings, passed = bump("run.sh", script)
    assert [message for _, message in findings] == [
        "4: --old-flag is gone from sglang 0.5.22",
        "7: SGLANG_SPLIT is gone from sglang 0.5.22",
        "1: ai-dynamo 1.5.0 is outside >=1.6.0.dev20261013",
    ]
    assert list(passed) == ["--tp-size", "--no-overlap"]


def test_a_kubernetes_recipe(bump):
    manifest = """\
containers:
  - command: [python3, -m, sglang.launch_server]
    args:
      - --tp-size
      - "8"
      - --old-flag
    env:
      - {name: SGLANG_SPLIT, value: "1"}
  - {command: [sidecar], args: [--verbose]}
"""
    findings, passed = bump("pod.yml", manifest)
    assert ([message.split()[:2] for _, message in findings], list(passed)) == (
        [["6:", "--old-flag"], ["8:", "SGLANG_SPLIT"]],
        ["--tp-size"],
    )


def test_settings_with_no_section_or_command_around_them(bump):
    findings, passed = bump("flags.txt", "--overlap\n--old-flag 1\n")
    assert (findings, list(passed)) == (
        [("error", "2: --old-flag is gone from sglang 0.5.22"), NO_SERVER],
        ["--overlap"],
    )
    findings, passed = bump("config.yaml", "name: mine\nserver:\n  tp-size: 2\n  old-flag: true\n")
    assert (findings, list(passed)) == (
        [("error", "4: --old-flag is gone from sglang 0.5.22"), NO_SERVER],
        ["--tp-size"],
    )


def test_a_folder_is_read_in_place(bump, index, tmp_path):
    shutil.unpack_archive(next(index.folder.glob("sglang-0.5.22*")), tmp_path / "site", "zip")
    (tmp_path / "site" / "sglang" / "srt" / "run.py").write_text("envs.SGLANG_SPLIT.get()")
    assert bump("env.sh", "export SGLANG_SPLIT=1", tmp_path / "site") == ([NO_SERVER], {"SGLANG_SPLIT": ""})


def test_a_recipe_that_sets_nothing_is_not_passed(bump):
    assert bump("empty.yaml", "name: x\n") == ([NO_SERVER], {})


def test_broken_yaml_is_refused(bump):
    assert "broken.yaml:2: this is neither YAML" in bump("broken.yaml", "a: [1\n")


def test_a_choice_that_is_gone(bump):
    assert bump("run.sh", "sglang serve m --attention nsa_v1") == (
        [("error", "1: sglang 0.5.22 refuses --attention nsa_v1")],
        {},
    )
    assert bump("run.sh", "sglang serve m --attention triton") == ([], {"--attention": ""})


def test_what_cannot_be_known_is_said(bump):
    findings, passed = bump("run.sh", 'sglang serve m --tp-size $TP --overlap $MORE "$@"')
    assert sorted(findings) == [
        ("skipped", "1: cannot tell which flags $@ gives the server"),
        ("skipped", "1: cannot tell which flags $MORE gives the server"),
    ]
    assert list(passed) == ["--tp-size", "--overlap"]


def test_another_server_is_not_judged_and_not_passed(bump):
    assert bump("run.sh", "export SGLANG_KEPT=1\nvllm serve m --old-flag") == (
        [NO_SERVER],
        {"SGLANG_KEPT": ""},
    )


def test_a_key_that_is_switched_off_is_only_a_warning(bump):
    findings, _ = bump("recipe.yaml", "sglang_config:\n  decode:\n    old-flag: false\n")
    assert findings == [("warning", "3: --old-flag is gone from sglang 0.5.22")]


def test_the_json_shows_only_harmless_values_of_flags(bump, tmp_path):
    bump("run.sh", "python -m sglang.launch_server --tp 4 --admin-keys hunter2")
    sides = tmp_path / "0.5.21", tmp_path / "0.5.22"
    result = gpubake("-C", tmp_path, "diff", *sides, "--recipe", tmp_path / "run.sh", "--json")
    (command,) = json.loads(result.stdout)["recipe"]["commands"]
    assert [flag["values"] for flag in command["flags"]] == [["4"], ["(hidden)"]]


def test_a_refused_value_that_may_be_a_credential_is_hidden(bump, tmp_path):
    bump("run.sh", "sglang serve m --model-overrides hunter2 hunter3")
    result = gpubake(
        "-C", tmp_path, "diff", "sglang==0.5.21", "sglang==0.5.22", "--recipe", tmp_path / "run.sh"
    )
    assert "refuses --model-overrides (hidden) (hidden)" in " ".join(result.stdout.split())
    assert "hunter" not in result.stdout
