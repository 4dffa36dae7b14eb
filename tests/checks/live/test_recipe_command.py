"""`check --recipe`, from the command line to the image's own parser."""

import json

import pytest

pytestmark = pytest.mark.engine

PARSER = """\
class ServerArgs:
    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--disaggregation-transfer-backend", choices=["mooncake", "nixl"])
"""


def test_a_recipe_is_judged_afresh_by_the_images_files_and_parser(sample, tmp_path):
    image = sample.changed(files={"sglang/srt/__init__.py": "", "sglang/srt/server_args.py": PARSER}).image
    recipe = tmp_path / "run.sh"

    def findings(flags, *options):
        recipe.write_text(f"python3 -m sglang.launch_server --disaggregation-transfer-backend {flags}\n")
        result = sample.stack.run("check", image, "--only", "lock", "--recipe", recipe, "--json", *options)
        found = [each for each in json.loads(result.stdout)["findings"] if each["severity"] != "note"]
        assert result.exit_code == any(each["severity"] == "error" for each in found)
        return found

    assert findings("mooncake") == []
    nixl, gone = findings("nixl --gone")
    assert nixl["fix"] == "build the image with --with nixl, or with --with upstream"
    assert gone["message"] == f"{recipe}:1: --gone is unknown to sglang 0.5.22"
    assert [each["severity"] for each in findings("mooncake --gone", "--static")] == ["error"]
