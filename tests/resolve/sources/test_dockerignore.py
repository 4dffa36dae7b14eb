"""A .dockerignore means here what it means to BuildKit."""

import subprocess

import pytest

from builder.errors import BadInput
from builder.resolve.sources.dockerignore import DockerIgnore
from tests.resolve.sources.test_identity import members

PATTERNS = """\
# comment
  /top  \r
./dotted/../folder/
**/secrets
**.pem
\\[x\\]
n[^0-9]
*.md
!README.md
docs
!docs/**/kept
"""
OUT = ["top", "folder/a", "a/b/secrets/c/d", "a/b/k.pem", "[x]", "na", "a.md", "docs/a/b"]
KEPT = ["# comment", "TOP", "a/top", "x", "n1", "a/a.md", "README.md", "docs/a/kept", ".dockerignore"]


@pytest.fixture
def context(tmp_path):
    for name in OUT + KEPT:
        (tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "context" / name).write_text(PATTERNS)
    return tmp_path / "context"


def test_patterns(context):
    ignore = DockerIgnore(context, context)
    assert [name for name in OUT + KEPT if ignore.excludes(context / name)] == OUT


@pytest.mark.engine
def test_buildkit_agrees(context, engine, tmp_path):
    out = tmp_path / "out"
    command = [*engine.command, "buildx", "build", "--file", "-", "--output", out, context]
    subprocess.run(command, input=b"FROM scratch\nCOPY . /\n", check=True)
    assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} == set(KEPT)


def test_a_bad_pattern_is_refused_with_its_line(tmp_path):
    (tmp_path / ".dockerignore").write_text("a\n[z-a]\n")
    with pytest.raises(BadInput, match=r"\.dockerignore:2"):
        DockerIgnore(tmp_path, tmp_path)


def test_a_source_tree_leaves_out_what_it_names(tree, locked):
    tree.commit({".dockerignore": "**/.env\ntracked.key\n", "tracked.key": ""})
    tree.write({"app/.env": ""})
    assert members(locked(tree.root)) == [".dockerignore", "app/__init__.py", "pyproject.toml"]
