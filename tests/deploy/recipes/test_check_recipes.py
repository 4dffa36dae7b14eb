import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from builder.checks.live.probe import recipe as probe
from builder.deploy.recipes.check import check_recipes
from builder.inventory.subject import ImageOrFolder
from builder.spec.stack import Feature
from builder.spec.support import Support
from tests.helpers.subjects import SITE, package, write_folder

SERVER_ARGS = """
import argparse, logging

class Old(argparse.Action):
    def __call__(self, *_):
        logging.getLogger(__name__).warning("--old is deprecated. Use --new.")

class ServerArgs:
    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--model-path", required=True)
        parser.add_argument("--tp-size", type=int)
        parser.add_argument("--graph-decode")
        parser.add_argument("--graph-prefill")
        parser.add_argument("--new", action="store_true", help="Replaces --ancient.")
        parser.add_argument("--old", action=Old, nargs=0)
        parser.add_argument("--disaggregation-mode")
        parser.add_argument("--disaggregation-transfer-backend", choices=["mooncake", "nixl"])
"""
FEATURES = {
    "nixl": Feature(description="", requires=("nixl",)),
    "router": Feature(description="", requires=("sglang-router",)),
    "all": Feature(
        description="",
        includes=("nixl",),
        packages=("wget",),
        links={"/sgl-workspace/sglang/python/sglang": "x"},
        env={"BUILD_COMMIT": "x"},
    ),
}


@pytest.fixture
def check(read, shipped, tmp_path, monkeypatch):
    """Checks a recipe against a tiny root file system. The probe runs in this process."""
    spec = replace(shipped, features=FEATURES)
    modules = {"sglang/launch_server.py": "", "sglang/srt/server_args.py": SERVER_ARGS}
    programs = ["/usr/bin/python3", "/usr/bin/grep", "/usr/bin/apt-get", "/usr/bin/pip", "/bin/sh"]
    files = package("sglang", "1.0", modules) | dict.fromkeys([*programs, "/etc/os-release"], "")
    root = write_folder(tmp_path / "root", files)
    for program in programs:
        (root / program[1:]).chmod(0o755)
    monkeypatch.syspath_prepend(f"{root}{SITE}")

    def run_tasks(tasks):
        calls = {name: getattr(probe, task.call.removeprefix("recipe.")) for name, task in tasks.items()}
        seen = {
            name: dict(call(**json.loads(json.dumps(tasks[name].arguments)))) for name, call in calls.items()
        }
        return {name: SimpleNamespace(seen=json.loads(json.dumps(seen[name])), ending=None) for name in tasks}

    def run(text, name="run.sh", *, live=True, more=None):
        write_folder(root, more or {})
        session = SimpleNamespace(spec=spec, run=run_tasks) if live else None
        run.findings = check_recipes([read(text, name)], ImageOrFolder("root", root), spec, session)
        return [(f.severity, f.message.removeprefix(f"{name}:").strip(), f.fix) for f in run.findings[1:]]

    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
        del sys.modules[name]


def test_a_recipe_that_fits_gets_only_its_counts(check):
    script = "nvidia-smi | grep H100\ncd /tmp/x\nSERVE --model-path /models/m --tp 2 --new --dyn-x > /logs/l"
    assert check(script) == []
    assert [(each.check, each.severity, each.message) for each in check.findings] == [
        (
            "recipe",
            "note",
            "run.sh: read 1 server command (line 3) with 4 flags, 3 programs, 1 path and 1 module",
        )
    ]


@pytest.mark.parametrize(
    ("line", "missing", "fix"),
    [
        ("numactl -H", "program numactl", "install the Debian package numactl, as `gpubake image` does"),
        ("wget x", "program wget", "build the image with --with all, which adds the Debian package wget"),
        ("/usr/bin/jq", "path /usr/bin/jq", "add the Debian package jq to [image] packages"),
        ("mystery", "program mystery", "add the package that holds it"),
        ("python3 -m lmcache", "module lmcache", "add lmcache to [stack] requires"),
        (
            "python3 -m sglang.gone",
            "module sglang.gone",
            "sglang 1.0 has no such module: use a release that has it",
        ),
        ("cd /sgl-workspace/sglang", "path /sgl-workspace/sglang", "build the image with --with all"),
        ("cd /usr/src/x", "path /usr/src/x", "mount it, or copy it into the image"),
        (
            "SERVE --disaggregation-transfer-backend nixl --disaggregation-mode decode",
            "module nixl",
            "build the image with --with nixl, or with --with all",
        ),
        (
            "SERVE --disaggregation-mode prefill",
            "module mooncake.engine",
            "install mooncake, as `gpubake image` does",
        ),
    ],
)
@pytest.mark.parametrize("live", [True, False])
def test_what_is_missing_comes_with_what_brings_it(check, line, missing, fix, live):
    found = [each for each in check(f"{line}\nSERVE", live=live) if each[0] != "skipped"]
    assert found == [("error", f"1: the image has no {missing}", fix)]


def test_a_backend_that_is_there_passes(check):
    assert check("SERVE --disaggregation-transfer-backend nixl", more={f"{SITE}/nixl/__init__.py": ""}) == []


def test_a_front_end_needs_its_module(check):
    recipe = "frontend: {type: sglang}\nsglang_config: {agg: {tp-size: 1}}"
    assert check(recipe, "r.yaml") == [
        ("error", "1: the image has no module sglang_router", "build the image with --with router")
    ]
    assert [each[:2] for each in check(recipe.replace(": sglang", ": dynamo"), "r.yaml")] == [
        ("warning", "1: the image has no module dynamo")
    ]


@pytest.mark.parametrize(
    ("lines", "severities"),
    [
        ("apt-get install -y procps; pgrep x", []),
        ("pip install -U 'sglang-router>=1'; python3 -m sglang_router.launch_router", []),
        ("apt-get install -y procps; wget x", ["error"]),
        ("apt-get install -y something; mystery", ["warning"]),
        ("pip install -r needs.txt; python3 -m lmcache", ["warning"]),
        ("command -v wget && wget x", ["note"]),
        ("/workspace/tool", ["warning"]),
    ],
)
def test_what_the_recipe_may_bring_itself_is_no_error(check, lines, severities):
    assert [severity for severity, _, _ in check(f"{lines}\nSERVE")] == severities


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("--gone", ("error", "1: --gone is unknown to sglang 1.0", "take it out")),
        ("--ancient", ("error", "1: --ancient is unknown to sglang 1.0", "did you mean --new?")),
        (
            "--graph $N",
            (
                "error",
                "1: --graph is ambiguous in sglang 1.0",
                "did you mean --graph-decode or --graph-prefill?",
            ),
        ),
        ("--tp-size two", ("error", "1: sglang 1.0 refuses --tp-size two", "")),
        ("--tp-size", ("error", "1: sglang 1.0 refuses --tp-size", "")),
        ("--new true", ("error", "1: sglang 1.0 refuses --new true", "")),
        (
            "--disaggregation-transfer-backend=nixel",
            ("error", "1: sglang 1.0 refuses --disaggregation-transfer-backend nixel", "did you mean nixl?"),
        ),
        ("--old", ("warning", "1: --old is deprecated in sglang 1.0", "")),
        ("--tp-size $N --new $MORE", ("skipped", "1: cannot tell which flags $MORE gives the server", "")),
        (
            "--disaggregation-transfer-backend $B",
            ("skipped", "cannot tell which choice is given to --disaggregation-transfer-backend", ""),
        ),
    ],
)
def test_the_images_own_source_judges_flags_without_a_container(check, flags, finding):
    assert check(f"SERVE {flags}", live=False) == [finding]


@pytest.mark.parametrize("text", ["import absent", "def broken(:"])
def test_a_parser_that_cannot_be_read_passes_nothing(check, text):
    found = check("SERVE --new", more={f"{SITE}/sglang/srt/server_args.py": text})
    assert [severity for severity, _, _ in found] == ["skipped"]


def test_a_stack_that_declares_no_server_is_told_so(read, shipped, tmp_path):
    bare = replace(shipped, support=Support())
    findings = check_recipes([read("SERVE --gone")], ImageOrFolder("root", tmp_path), bare, None)
    assert "run.sh: no flag can be checked: the stack sglang declares no server" in [
        each.message for each in findings if each.severity == "error"
    ]


def test_a_file_with_no_server_command_is_a_finding(check):
    assert check("grep a b") == [("error", "no server command was found, so no flag was checked", "")]


def test_a_server_in_another_image_is_not_judged(check):
    assert check("docker run root SERVE --new\ndocker run other:1 sh -c 'wget x; SERVE --gone'") == [
        ("skipped", "2: this server was not judged: it runs in other:1", "")
    ]
