"""A project's own steps, on the real engine."""

import json
import subprocess

import pytest

from builder.build.options import BuildOptions
from builder.errors import BadInput
from tests.helpers.stack import SITE
from tests.helpers.stack_probe import blobs, layers, python

pytestmark = [pytest.mark.engine, pytest.mark.slow]

TOKEN = "s3cret-of-a-step"
DIFF = """\
--- a/python/sglang/__init__.py
+++ b/python/sglang/__init__.py
@@ -1,2 +1,3 @@
 import torch, sgl_kernel
+patched = "yes"
 __version__ = '0.5.22'
"""
SCRIPT = r"""
# A comment, a here-document and a continuation.
cat > /srv/made <<EOF
$(cat /etc/motd) \$HOME
EOF
test "$TOKEN" = "$(cat /run/secrets/TOKEN)" \
    && echo "the token is $TOKEN"
"""
LOOK = """
import json, os, sglang
stat = lambda path: [os.lstat(path).st_uid, oct(os.lstat(path).st_mode)[-3:]]
print(json.dumps([os.getuid(), os.getcwd(), sglang.patched, open("/srv/made").read(),
                  stat("/usr/lib/my tools/go.sh"), os.readlink("/usr/lib/my tools/link")]))
"""


@pytest.fixture
def own(stack, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    (stack.folder / "tools").mkdir()
    (stack.folder / "tools/go.sh").write_text("#!/bin/sh\n")
    (stack.folder / "tools/go.sh").chmod(0o700)
    (stack.folder / "tools/link").symlink_to("go.sh")
    (stack.folder / "motd").write_text("hello")
    (stack.folder / "fix.diff").write_text(DIFF)
    steps = [
        {"patch": {"package": "sglang", "file": "fix.diff"}},
        {"copy": {"from": "tools", "to": "/lib/my tools", "owner": 1000}},
        {"copy": {"from": "motd", "to": "/etc"}},
        {"run": SCRIPT, "secrets": "TOKEN"},
    ]
    for key, value in {"steps": steps, "user": 1000, "entrypoint": ["false"], "workdir": "/srv"}.items():
        stack.set("image.toml", "image", key, value)
    return stack


def test_an_image_with_steps_passes_the_gate_as_its_user(own, engine):
    result = own.run("image", "--arch", "amd64", "--json")
    assert result.exit_code == 0 and "entrypoint" not in result.stderr, result.stderr
    image = json.loads(result.stdout)["digest"]
    seen = json.loads(python(engine, image, LOOK))
    assert seen == [1000, "/srv", "yes", "hello $HOME\n", [1000, "755"], "go.sh"]
    assert not any(TOKEN.encode() in blob for blob in blobs(engine, image))

    lock = next((own.constraints / "locks").glob("*amd64.toml"))
    changes = json.loads(own.run("diff", lock, image, "--json").stdout)["gpu_stack"]
    assert [(each["name"], each["kind"], each["after"][:17]) for each in changes] == [
        ("sglang", "patched", "0.5.22 + fix.diff")
    ]


@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_the_digest_follows_content_alone_and_an_edit_changes_the_last_layers(own, engine, arch):
    first = own.build(engine, arch)
    assert own.build(engine, arch, BuildOptions(no_cache=True)).digest == first.digest
    logs = "".join(path.read_text() for path in own.folder.glob("build/logs/*"))
    assert "the token is ***" in logs and TOKEN not in logs

    (own.folder / "motd").write_text("edited")
    pairs = zip(layers(engine, first.digest), layers(engine, own.build(engine, arch).digest), strict=True)
    changed = [a != b for a, b in pairs]
    assert sum(changed) == 2 and any(changed[-2:])


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ({"run": f"sed -i 1d {SITE}/sglang/__init__.py"}, r"hunk 1 of sglang/__init__.py \(@@ -1,2 \+1,3 @@"),
        ({"run": "false\necho reached"}, "`false ...` ended with status 1"),
        ({"run": "cp -p /run/secrets/TOKEN /kept", "secrets": "TOKEN"}, "left the secret TOKEN in /kept"),
    ],
)
def test_a_step_that_fails_says_why(own, engine, step, said):
    own.set("image.toml", "image", "steps", [step, {"patch": {"package": "sglang", "file": "fix.diff"}}])
    with pytest.raises(BadInput, match=said):
        own.build(engine, "amd64")


def test_an_image_with_steps_is_released_with_its_patch_in_the_sbom_and_verified(own, registry):
    own.set("image.toml", "image", "entrypoint", ["/absent"])
    repository = f"{registry.host}/team/own"
    result = own.run("release", "--repository", repository, "--arch", "amd64", "--tag", "own")
    assert result.exit_code == 0 and "/absent is missing" in result.output, result.stderr
    assert "fix.diff sha256:" in next(own.folder.glob("build/release/**/sbom-amd64*")).read_text()
    verified = own.run("release", "--verify", f"{repository}:own")
    assert verified.exit_code == 0, verified.output


def test_the_command_in_the_header_builds_the_steps_without_gpubake_or_ignored_files(own, engine):
    (own.folder / ".gitignore").write_text(".env\n")
    (own.folder / "tools/.env").write_text(TOKEN)
    assert own.run("render", "--arch", "amd64").exit_code == 0
    folder, mirrors = own.folder / "dockerfiles/v0.5.22-cu130", own.folder / "mirrors"
    mirrors.write_text(f"export PIP_INDEX_URL={own.index.url} UV_DEFAULT_INDEX={own.index.url}\n")
    words = (folder / "Dockerfile").read_text().partition("#     docker ")[2].partition("\n")[0].split()
    secrets = ["--secret", f"id=mirrors,src={mirrors}", "--secret", "id=TOKEN"]
    subprocess.run([*engine.command, *words, "--network=host", *secrets], cwd=folder, check=True)
    code = "import os; print(sorted(os.listdir('/lib/my tools')), open('/etc/motd').read())"
    for image in ("sglang:v0.5.22-cu130", own.build(engine, "amd64").digest):
        assert python(engine, image, code) == "['go.sh', 'link'] hello"
