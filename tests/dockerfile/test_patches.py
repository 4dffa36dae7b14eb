"""Diffs from the real `git` and `diff`, applied to an installed package by the build's own tool."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builder.dockerfile import step_tool
from builder.dockerfile.patches import read_patch
from builder.spec.document import Place
from builder.spec.image import PatchStep

BODY = "".join(f"line{number} = {number}\n" for number in range(30))
FILES = {"pkg/__init__.py": "", "pkg/a.py": BODY, "pkg/sub/b.py": "b = 1\n", "pkg/old.py": BODY + "old = 1\n"}


def write(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def diff_of(folder, before, after, *program):
    write(folder / "a/python", before)
    write(folder / "b/python", after)
    program = program or ("git", "diff", "--no-index", "--no-prefix", "--find-renames")
    return subprocess.run([*program, "a", "b"], cwd=folder, capture_output=True).stdout


def apply(folder, installed, diff, exclude=()):
    """Returns the package's files afterwards."""
    site, description = folder / "site", folder / "image.json"
    record = "".join(f"{name},,\n" for name in [*installed, "pkg-1.dist-info/RECORD"])
    write(site, {**installed, "pkg-1.dist-info/RECORD": record, "pkg-1.dist-info/METADATA": "Name: pkg\n"})
    description.write_text('{"patched": []}')
    (folder / "fix.diff").write_bytes(diff)
    step = PatchStep(package="pkg", file="fix.diff", exclude=exclude)
    plan = read_patch(step, Place("own.toml", "", project=folder)).plan
    (folder / "plan").write_text(json.dumps({"from": "fix.diff", **plan}))
    step_tool.patch(folder / "plan", folder, site, description)
    return {path.relative_to(site).as_posix(): path.read_bytes().decode() for path in site.rglob("*.py")}


@pytest.mark.parametrize("program", [(), ("diff", "-ruN")])
def test_files_are_changed_added_renamed_and_removed(tmp_path, program):
    after = {
        "pkg/__init__.py": "filled = True",
        "pkg/a.py": BODY.replace("line2 ", "two ").replace("line28 ", "other "),
        "pkg/sub/new.py": "new = 1\n",
        "pkg/moved.py": BODY + "old = 2\n",
    }
    assert apply(tmp_path, FILES, diff_of(tmp_path, FILES, after, *program)) == after
    record = (tmp_path / "site/pkg-1.dist-info/RECORD").read_text()
    assert {line.split(",")[0] for line in record.splitlines() if "sha256=" in line} == after.keys()
    assert "b.py" not in record
    assert Path(importlib.util.cache_from_source(tmp_path / "site/pkg/a.py")).is_file()
    described = json.loads((tmp_path / "image.json").read_text())
    assert len(described["patched"]) == 4 and described["patches"][0]["file"] == "fix.diff"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_plan_points_into_the_diff_and_refuses_another(tmp_path, encoding):
    after = {"pkg/a.py": BODY.replace("line20 ", "privé ")}
    diff = diff_of(tmp_path, {"pkg/a.py": BODY}, after).decode().replace("\n", "\r\n")
    assert apply(tmp_path, {"pkg/a.py": BODY}, diff.encode(encoding)) == after
    assert "priv" not in (tmp_path / "plan").read_text()
    (tmp_path / "fix.diff").write_text(diff.replace("priv", "edit"))
    with pytest.raises(SystemExit, match="has changed since"):
        step_tool.patch(tmp_path / "plan", tmp_path, tmp_path / "site", tmp_path / "image.json")


def test_a_hunk_may_have_moved_and_line_ends_stay(tmp_path):
    changed = BODY.replace("line20 ", "twenty ")
    diff = diff_of(tmp_path, {"pkg/a.py": BODY}, {"pkg/a.py": changed})
    installed = {"pkg/a.py": f"more = 1\n{BODY}".replace("\n", "\r\n")}
    assert apply(tmp_path, installed, diff) == {"pkg/a.py": f"more = 1\n{changed}".replace("\n", "\r\n")}


@pytest.mark.parametrize(("line28", "said"), [("theirs ", "fails"), ("ours ", "is applied already")])
def test_a_hunk_that_does_not_apply_is_named(tmp_path, line28, said):
    changed = BODY.replace("line2 ", "two ").replace("line28 ", "ours ")
    diff = diff_of(tmp_path, {"pkg/a.py": BODY}, {"pkg/a.py": changed})
    with pytest.raises(
        SystemExit, match=rf"fix.diff .* hunk 2 of pkg/a.py \(@@ -26,5 \+26,5 @@, line 13\) {said}"
    ):
        apply(tmp_path, {"pkg/a.py": BODY.replace("line28 ", line28)}, diff)


def test_a_file_outside_the_package_must_be_excluded(tmp_path):
    after = {**FILES, "pkg/sub/b.py": "b = 2\n"}
    diff = diff_of(tmp_path, FILES, {**after, "test/test_b.py": "assert True\n"})
    with pytest.raises(SystemExit, match=r"test_b\.py is not in the package; list it under `exclude`"):
        apply(tmp_path, FILES, diff)
    assert apply(tmp_path, FILES, diff, exclude="*/test/*") == after


texts = st.lists(st.sampled_from(["a\n", "b\n", "\n", "c", "# --- x\n", "# é\n"]), max_size=25).map("".join)


@settings(max_examples=40)
@given(before=texts, after=texts, context=st.sampled_from("013"))
def test_a_diff_turns_its_old_text_into_its_new_one(tmp_path_factory, before, after, context):
    folder, after = tmp_path_factory.mktemp("patch"), after + "#"
    diff = diff_of(folder, {"pkg/a.py": before}, {"pkg/a.py": after}, "diff", "-r", f"-U{context}")
    assert apply(folder, {"pkg/a.py": before}, diff) == {"pkg/a.py": after}
