"""An image is judged by its own files."""

import json

import pytest

from tests.helpers.cli import gpubake
from tests.helpers.subjects import SITE, image, own_results, package, report  # noqa: F401

CHECKOUT = "/workspace/sglang/python"
ARGS = f"{CHECKOUT}/sglang/srt/server_args.py"
ORIGIN = json.dumps({"url": f"file://{CHECKOUT}", "dir_info": {"editable": True}})


def declaring(flag):
    return f"class ServerArgs:\n    def add_cli_args(parser):\n        parser.add_argument('{flag}')\n"


@pytest.fixture
def images(tmp_path):
    """An editable install under a version that no index has, and the same with a patch in a later layer."""
    installed = package("sglang", "0.0.0.dev7") | {
        f"{SITE}/sglang-0.0.0.dev7.dist-info/direct_url.json": ORIGIN,
        f"{CHECKOUT}/sglang/__init__.py": "",
        f"{CHECKOUT}/sglang/launch_server.py": "import os; os.getenv('SGLANG_KEPT')",
        ARGS: declaring("--before"),
    }
    (tmp_path / "run.sh").write_text("SGLANG_KEPT=1 python3 -m sglang.launch_server --before 1 --after 2\n")
    return image(tmp_path, installed), image(tmp_path, installed, {ARGS: declaring("--after")})


def test_check_and_diff_read_a_patched_editable_install(images, tmp_path):
    recipe = tmp_path / "run.sh"
    diff = json.loads(gpubake("-C", tmp_path, "diff", *images, "--recipe", recipe, "--json").stdout)
    assert [each["message"] for each in diff["findings"]] == [
        f"{recipe}:1: --before is gone from sglang 0.0.0.dev7"
    ]
    assert [each["name"] for each in diff["recipe"]["passed"]] == ["--after", "SGLANG_KEPT"]
    for subject, unknown in zip(images, ["--after", "--before"], strict=True):
        findings = report(subject, "--recipe", recipe)["findings"]
        assert [each["message"] for each in findings if " is unknown to " in each["message"]] == [
            f"{recipe}:1: {unknown} is unknown to sglang 0.0.0.dev7"
        ]
