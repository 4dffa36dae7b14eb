"""What `release` refuses, or shows, before it needs an engine."""

import json

import pytest

from tests.helpers.registries import put_image
from tests.helpers.registry import closed_port


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--revision", "0123abcd"], "pass --wheel"),
        (["--revision", "main"], "is not a commit hash"),
        (["--require", "tinydep"], "name it with --tag"),
        (["--tag", "same"], "would both be tagged same"),
        (["--tag", "{date}"], "--tag: '{date}' has a field that is not one of"),
        (["--tag", "x" * 129], "at most 128"),
        (["--date", "03/04/2026"], "is not a date"),
        (["--context", "riscv=a"], "unknown architecture"),
        (["--system", "a", "--system", "b"], "write ARCH= before each"),
        (["--system", "oci:no=such"], "no=such is not an OCI layout"),
        (["--system", "a", "--refresh-system"], "--system names one"),
        (["--no-tag", "--force"], "--force has no effect with --no-tag"),
        (["--join", "parts", "--compression", "gzip"], "--compression has no effect with --join"),
        (["--verify", "x"], "--repository has no effect with --verify"),
        (["--repository", "127.0.0.1:1/app:1"], "names an image"),
        (["--repository", ""], "REPOSITORY="),
    ],
)
def test_bad_usage(unbuilt_stack, flags, message):
    result = unbuilt_stack.run("release", "--repository", f"127.0.0.1:{closed_port()}/app", *flags)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "holds no *.part.json"),
        ('{"format": 2}', "upgrade gpubake"),
        ('{"form', "not a release's part"),
    ],
)
def test_parts_that_cannot_be_read(unbuilt_stack, registry, tmp_path, text, message):
    (parts := tmp_path / "parts").mkdir()
    if text:
        (parts / "a.part.json").write_text(text)
    result = unbuilt_stack.run("release", "--repository", f"{registry.host}/app", "--join", parts)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_dry_run_says_where_each_image_is_built_and_which_tags_exist(unbuilt_stack, registry):
    digest = put_image(f"{registry.host}/app:v0.5.22-cu130")
    lock = unbuilt_stack.lock("amd64")
    flags = ("--dry-run", "--json", "--force", "--context", "near", "--context", "aarch64=far")
    plain, pinned = json.loads(
        unbuilt_stack.run("release", "--repository", f"{registry.host}/app", *flags).stdout
    )["plan"]
    assert [(each["context"], each["lock"]) for each in plain["images"]] == [
        ("near", lock.checksum),
        ("far", None),
    ]
    assert [family["tags"][0]["digest"] for family in (plain, pinned)] == [digest, None]


def test_verify_refuses_an_image_that_it_did_not_make(unbuilt_stack, registry):
    put_image(f"{registry.host}/app:1")
    result = unbuilt_stack.run("release", "--verify", f"{registry.host}/app:1")
    assert result.exit_code == 2
    assert "was not released by gpubake" in result.stderr
