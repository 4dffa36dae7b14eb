"""Variables that a rule sets in the image."""

import pytest

from builder.errors import BadInput
from tests.helpers.cli import gpubake
from tests.helpers.subjects import image, package, problems, runtime

PROBE = "SGLANG_ENABLE_FAILED_SESSION_PROBE"
RULE = """\
[[rules]]
id = "quiet"
reason = "it talks"
if-installed = "mooncake-transfer-engine<0.3.8"
"""


@pytest.mark.parametrize(
    ("release", "gpu", "off"),
    [("0.5.23", "gb200", True), ("0.5.23", "gb300", False), ("0.5.22", "gb200", False)],
)
def test_the_probe_is_off_only_beside_the_mooncake_that_lacks_it(tmp_path, release, gpu, off):
    result = gpubake("-C", tmp_path, "render", "--stdout", "--release", release, "--gpu", gpu)
    assert (result.exit_code, f'{PROBE}="0"' in result.stdout) == (0, off)


def test_a_variable_follows_the_lock_leaves_it_fresh_and_yields_to_the_project(unbuilt_stack):
    def rendered(*options):
        return unbuilt_stack.run("render", "--stdout", "--gpu", "gb200", *options).stdout

    lock = unbuilt_stack.lock("arm64")
    unbuilt_stack.write("quiet.toml", RULE + 'image-env = { TALK = "no" }')
    assert unbuilt_stack.lock("arm64") == lock
    assert 'TALK="no"' in rendered()
    for rule in ("gb200-mooncake", "quiet"):
        text = rendered("--without-rule", rule)
        assert ("FROM" in text, "TALK" in text) == (True, False)
    unbuilt_stack.set("image.toml", "image", "env", "TALK", "yes")
    assert 'TALK="yes"' in rendered()


def test_a_condition_with_no_variable_is_refused(unbuilt_stack):
    unbuilt_stack.write("quiet.toml", RULE + 'pin = "torch>=2"')
    with pytest.raises(BadInput, match="if-installed only limits image-env"):
        _ = unbuilt_stack.project.spec


def test_an_image_that_lacks_the_variable_gets_a_warning(tmp_path):
    def fixes(mooncake, **env):
        files = runtime(13) | package("sglang", "0.5.23") | package("mooncake-transfer-engine", mooncake)
        return [each["fix"] for each in problems(image(tmp_path, files, env=env), "rules")]

    assert f"set {PROBE}=0" in fixes("0.3.7.post2")
    assert f"set {PROBE}=0" not in fixes("0.3.7.post2", **{PROBE: "0"}) + fixes("0.3.13")
