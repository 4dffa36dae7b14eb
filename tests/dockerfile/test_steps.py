"""A project's own steps, as far as they go without an engine."""

import json
import os
import subprocess

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from hypothesis import example, given
from hypothesis import strategies as st

from builder.build.image import context_checksum
from builder.build.secrets import step_secrets
from builder.dockerfile import project_files
from builder.dockerfile.model import Run
from builder.dockerfile.shell import Command
from builder.errors import BadInput

MOTD = {"copy": {"from": "files/motd", "to": "/etc/motd"}}
DIFF = "--- a/python/sglang/x.py\n+++ b/python/sglang/x.py\n@@ -1 +1 @@\n-a\n+b\n"
PATCH = {"patch": {"package": "sglang", "file": "fix.diff"}}


@pytest.fixture
def own(unbuilt_stack):
    (unbuilt_stack.folder / "files").mkdir()
    (unbuilt_stack.folder / "files/motd").write_text("hello\n")
    (unbuilt_stack.folder / "fix.diff").write_text(DIFF)
    return unbuilt_stack


def rendered(stack, *steps, arch="amd64"):
    stack.set("image.toml", "image", "steps", list(steps))
    return stack.run("render", "--stdout", "--arch", arch, "--gpu", "none")


def test_steps_come_in_order_above_the_lock_and_before_the_user(own):
    own.set("image.toml", "image", "user", 1000)
    own.set("image.toml", "image", "entrypoint", ["sglang", "serve"])
    text = rendered(own, {"run": "first"}, MOTD, PATCH).stdout
    marks = [
        "--from=metadata",
        "\nfirst\n",
        " /etc/motd",
        "fix.diff",
        '["sglang", "serve"]\nCMD []\nUSER 1000',
    ]
    assert sorted(marks, key=text.index) == marks


def test_a_step_can_be_limited_to_some_targets(own):
    step = {"run": "only-here", "when": {"arch": "arm64"}}
    assert "only-here" not in rendered(own, step).stdout
    assert "only-here" in rendered(own, step, arch="arm64").stdout


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({}, "exactly one of"),
        ({"run": "a", **MOTD}, "exactly one of"),
        ({"run": " \n"}, "a script"),
        ({"secrets": "A", **MOTD}, "only a `run` step"),
        ({"run": "a", "when": {"gpu": "h101"}}, "unknown GPU h101"),
        ({"copy": {"from": "files/motd", "to": "etc"}}, "an absolute path"),
        ({"copy": {"from": "files/none", "to": "/a"}}, "no file or folder files/none"),
        ({"copy": {"from": "../wheels", "to": "/a"}}, "outside the project"),
        ({"copy": {"from": "/etc/hostname", "to": "/a"}}, "outside the project"),
        ({"copy": {"from": "link/hostname", "to": "/a"}}, "outside the project"),
        ({"patch": {"package": "sglang", "file": "link/hostname"}}, "outside the project"),
        ({"patch": {"package": "sglang", "file": "files/motd"}}, "changes no file"),
        ({"patch": {"package": "sglang", "file": "cut.diff"}}, "not a whole unified diff"),
        ({"patch": {"package": "sglnag", "file": "fix.diff"}}, "which the lock"),
    ],
)
def test_a_bad_step_is_refused_with_its_place(own, step, said):
    (own.folder / "link").symlink_to("/etc")
    (own.folder / "cut.diff").write_text(DIFF.removesuffix("+b\n"))
    result = rendered(own, step)
    assert result.exit_code == 2 and said in result.stderr and "image.toml:" in result.stderr, result.stderr


def test_too_many_files_are_refused(own, monkeypatch):
    monkeypatch.setattr(project_files, "MAX_FILES", 1)
    assert "past the limit" in rendered(own, {"copy": {"from": "files", "to": "/a"}}).stderr


def test_content_is_identity_and_time_stamps_and_line_ends_of_a_diff_are_not(own):
    own.set("image.toml", "image", "steps", [MOTD, PATCH])
    lock, motd, diff = own.lock("amd64"), own.folder / "files/motd", own.folder / "fix.diff"
    seen = [context_checksum(own.project.spec, lock)]
    os.utime(motd, (1, 1))
    diff.write_bytes(b"\xef\xbb\xbf" + DIFF.replace("\n", "\r\n").rstrip().encode())
    assert context_checksum(own.project.spec, lock) == seen[0]
    for edit in (
        lambda: motd.write_text("other"),
        lambda: motd.chmod(0o755),
        lambda: diff.write_text(DIFF.replace("+b", "+c")),
    ):
        edit()
        seen.append(context_checksum(own.project.spec, lock))
    assert len(set(seen)) == 4


def test_a_patch_gives_new_folders_to_the_caches_that_compile_from_its_package(own):
    def folders(*steps):
        lines = rendered(own, {"run": "true"}, *steps).stdout.split()
        return {line for line in lines if line.startswith(("TVM_FFI_CACHE_DIR", "FLASHINFER_WORKSPACE"))}

    plain = folders()
    assert len(plain) == 2 and folders(MOTD) == plain
    assert [line[:10] for line in folders(PATCH) & plain] == ["FLASHINFER"]
    assert not folders({"copy": {"from": "files/motd", "to": "/opt/sglang/lib/a.cuh"}}) & plain


def test_the_sbom_has_the_patch(own):
    own.set("image.toml", "image", "steps", [PATCH])
    text = own.run("export", "--format", "cyclonedx", "--arch", "amd64").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    (patched,) = (each for each in json.loads(text)["components"] if "pedigree" in each)
    assert (
        patched["name"] == "sglang" and "+b" in patched["pedigree"]["patches"][0]["diff"]["text"]["content"]
    )


PIECES = [
    "EOF",
    "EOF_",
    "\n",
    "\\\n",
    "'",
    '"',
    "$(id)",
    "`id`",
    "<<EOF",
    "# ",
    "RUN x",
    "\t",
    " ",
    "é",
    "\r",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=10).map("".join))
@example("Eé")
@example("EOFé")
def test_a_script_reaches_its_reader_unchanged(text):
    step = str(Run((Command("cat"),), stdin=text))
    end = step.partition("\n")[0].rpartition("<<")[2].strip("'")
    assert [line.strip() for line in step.split("\n")].count(end) == 1 and step.endswith(f"\n{end}")
    printed = subprocess.check_output(["sh", "-c", step.removeprefix("RUN ")]).decode()
    assert printed == text.rstrip("\n") + "\n"


def test_secrets_come_from_options_or_variables(own, monkeypatch):
    own.set("image.toml", "image", "steps", [{"run": "a", "secrets": ["A", "b"]}])
    image, target, file = own.project.spec.image, own.lock("amd64").target, own.folder / "files/motd"
    monkeypatch.setenv("A", "one")
    monkeypatch.setenv("OTHER", "two")
    assert step_secrets(image, target, [f"id=b,src={file}"]) == {"A": b"one", "b": file}
    assert step_secrets(image, target, ["id=b,env=OTHER"])["b"] == b"two"
    for options, said in (
        ([], "needs the secret b"),
        (["b=hunter2"], "takes id="),
        (["id=c"], "no step lists"),
    ):
        with pytest.raises(BadInput, match=said) as caught:
            step_secrets(image, target, options)
        assert "hunter2" not in str(caught.value)
