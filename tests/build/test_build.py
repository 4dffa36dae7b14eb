"""What a build makes of a lock, on the real engine."""

import json
import subprocess

import pytest

from builder.build.options import BuildOptions
from builder.build.pipeline import build_lock
from builder.errors import BadInput
from builder.resolve.options import LockOptions
from builder.spec.embedded import IMAGE_PATH, LOCK_PATH, parse_image_file
from builder.spec.lock import parse_lock
from tests.helpers.index import LocalIndex
from tests.helpers.stack import SITE, SmallStack
from tests.helpers.stack_probe import blobs, layers, python
from tests.helpers.wheels import make_wheel

pytestmark = pytest.mark.engine

AWKWARD = "a 'b' \"c\" $HOME ${x:-y} \\ # <<EOF `id` é\t\\"
UNTRUE_RECORDS = """
import base64, hashlib, importlib.metadata as m
for file in (f for d in m.distributions() for f in d.files if f.hash):
    digest = base64.urlsafe_b64encode(hashlib.sha256(file.locate().read_bytes()).digest()).rstrip(b"=")
    if digest.decode() != file.hash.value: print(file)
"""


@pytest.mark.slow
def test_the_same_lock_gives_the_same_digest_and_a_bump_changes_one_layer(stack, engine, tmp_path):
    first = stack.build(engine, "arm64")
    assert stack.build(engine, "arm64").reused

    # From the image's own lock, in another folder, behind another mirror, with nothing cached.
    lock = parse_lock(python(engine, first.digest, f"print(open({LOCK_PATH!r}).read())"), LOCK_PATH)
    with LocalIndex(tmp_path / "mirror") as mirror, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUBAKE_INDEX_PYPI", mirror.url)
        other = SmallStack(tmp_path / "elsewhere", mirror, stack.base)
        image = other.constraints / "image.toml"  # Nor does the installer's cache make a difference.
        image.write_text(image.read_text().replace("download-cache = false", "download-cache = true"))
        elsewhere = other.project
        options = BuildOptions(no_cache=True, compression="zstd")
        as_zstd = build_lock(elsewhere, lock, engine, options)
        exported = build_lock(elsewhere, lock, engine, BuildOptions(no_cache=True, load=False))
        assert mirror.bytes_sent > 0
    assert as_zstd.digest != first.digest and layers(engine, as_zstd.digest) == layers(engine, first.digest)
    assert exported.digest == first.digest

    stack.add_sglang(body="bumped = True")
    bumped = build_lock(stack.project, stack.lock("arm64", LockOptions(upgrade=("sglang",))), engine)
    changed = [
        a != b for a, b in zip(*(layers(engine, each.digest) for each in (first, bumped)), strict=True)
    ]
    assert changed[-2:] == [True, True] and sum(changed) == 2  # sglang, and the lock above it.


@pytest.mark.slow
def test_a_login_shell_finds_the_venvs_python(stack, engine):
    code = "import subprocess; subprocess.run(['sh', '-lc', 'command -v python; echo $PATH'])"
    program, path = python(engine, stack.build(engine, engine.arch, gpu="none").digest, code).splitlines()
    assert program == "/opt/sglang/bin/python" and path.count("/opt/sglang/bin") == 1


def test_a_private_runtime_loads_for_its_package_and_not_by_name(stack, engine):
    built = stack.build(engine, "arm64")
    code = f"""
import ctypes, mooncake.engine, torch
print(sorted({{line.split("/")[-1].strip() for line in open("/proc/self/maps") if "libcudart" in line}}))
try: ctypes.CDLL("libcudart.so.12")
except OSError: print("not by name")
{UNTRUE_RECORDS}
print(open({IMAGE_PATH!r}).read())
"""
    mapped, by_name, description = python(engine, built.digest, code).split("\n", 2)
    image = parse_image_file(description)
    user, copy = image.patched  # By path.
    assert copy.path.startswith(f"{SITE}/mooncake_transfer_engine.libs/libcudart-")
    assert user.path == f"{SITE}/mooncake/libengine.so"
    assert (mapped, by_name) == (str([copy.path.rpartition("/")[2], "libcudart.so.13"]), "not by name")
    assert (image.base, image.system) == (built.base, built.system.digest)


@pytest.mark.slow
def test_every_file_comes_from_its_own_place_and_no_password_is_kept(
    stack, engine, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "builder")
    for name in ("tied", "foldered", "mine"):
        stack.index.add(name, "1.0", files={f"{name}.py": "origin = 'the main index'"})
    make_wheel(stack.folder / "wheels", "foldered", "1.0", files={"foldered.py": "origin = 'a folder'"})
    mine = make_wheel(tmp_path, "mine", "1.0", files={"mine.py": "origin = 'supplied'"})
    for name in ("left", "right"):  # Each wins one path, and both would be in one layer.
        stack.index.add(name, "1.0", files={f"{path}.py": f"origin = {name!r}" for path in ("one", "two")})
    stack.write(
        "more.toml",
        """
        indexes.extra = { url = "https://extra.invalid/simple", packages = "tied" }
        indexes.folder = { url = "wheels", packages = "foldered" }
        rules = [
            { id = "one", reason = "a test", winner = { package = "left", paths = "one.py" } },
            { id = "two", reason = "a test", winner = { package = "right", paths = "two.py" } },
        ]
        """,
    )
    stack.require("tied", "foldered", "mine", "left", "right")
    stack.set("image.toml", "image", "env", {"AWKWARD": AWKWARD})
    stack.set("image.toml", "image", "labels", {"awkward": AWKWARD})
    stack.index.credentials = "main:netrc-s3cret"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login main password netrc-s3cret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with LocalIndex(tmp_path / "extra") as extra:
        extra.add("tied", "1.0", files={"tied.py": "origin = 'its own index'"})
        extra.credentials = "extra:url-s3cret'$x"
        monkeypatch.setenv("GPUBAKE_INDEX_EXTRA", extra.url.replace("://", "://extra:url-s3cret%27%24x@"))
        result = stack.run("image", "--arch", "amd64", "--wheel", mine, "--no-cache", "--json")
    assert result.exit_code == 0, result.stderr
    made = json.loads(result.stdout)
    assert not made["tag"].endswith("-amd64")  # A supplied wheel never passes for the plain image.

    code = "import os, tied, foldered, mine, one, two\n"
    code += "print([m.origin for m in (tied, foldered, mine, one, two)], repr(os.environ['AWKWARD']))"
    origins = ["its own index", "a folder", "supplied", "left", "right"]
    assert python(engine, made["digest"], code + UNTRUE_RECORDS) == f"{origins} {AWKWARD!r}"
    assert engine.image(made["digest"])["Config"]["Labels"]["awkward"] == AWKWARD
    assert not [path for path in stack.index.requests if "tied" in path or "foldered" in path]
    written = [path.read_bytes() for path in stack.folder.rglob("*") if path.is_file()]
    for data in (*written, result.output.encode(), caplog.text.encode(), *blobs(engine, made["digest"])):
        assert b"s3cret" not in data and stack.index.url.encode() not in data.replace(b"***@", b"")


@pytest.mark.slow
def test_an_environment_is_built_as_it_was_found(stack, engine):
    for name in ("left", "right"):
        stack.index.add(name, "1.0", files={"both.py": f"origin = {name!r}"})
    roots = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-runtime-cu12==12.9.79", "left==1.0", "right==1.0"]
    stack.set("stack.toml", "stack", "requires", roots)
    stack.set("stack.toml", "stack", "as-found", {"complete": True})
    built = stack.build(engine, "amd64")
    code = (
        "import importlib.metadata as m, os; print(len(list(m.distributions())), 'CUDA_HOME' in os.environ)"
    )
    # The loser's RECORD still claims the file, as it did where it was found.
    assert python(engine, built.digest, code + UNTRUE_RECORDS) == "4 False\nboth.py"


@pytest.mark.slow
def test_the_committed_dockerfile_builds_both_platforms_without_gpubake(stack, engine):
    assert stack.run("render", "--all").exit_code == 0
    mirrors = stack.folder / "mirrors"
    mirrors.write_text(f"export PIP_INDEX_URL={stack.index.url} UV_DEFAULT_INDEX={stack.index.url}\n")
    tag = "localhost/gpubake/test-plain:latest"
    command = [*engine.command, "buildx", "build", "--platform", "linux/amd64,linux/arm64", "--tag", tag]
    command += ["--network=host", "--secret", f"id=mirrors,src={mirrors}", "."]
    done = subprocess.run(
        command, cwd=stack.folder / "dockerfiles/v0.5.22-cu130", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "WARN" not in done.stderr
    for arch, machine in (("amd64", "x86_64"), ("arm64", "aarch64")):
        code = "import os, sglang, mooncake.engine; print(os.uname().machine)"
        run = [
            *engine.command,
            "run",
            "--rm",
            "--pull=never",
            "--network=none",
            f"--platform=linux/{arch}",
            tag,
        ]
        assert subprocess.check_output([*run, "python", "-c", code], text=True).strip() == machine
    engine.remove_image(tag)


@pytest.mark.slow
def test_debian_packages_are_installed_once_and_their_versions_recorded(stack, engine):
    stack.set("image.toml", "image", "packages", ["libnuma1"])
    built = stack.build(engine, engine.arch)
    code = "import ctypes, glob; ctypes.CDLL('libnuma.so.1'); print(glob.glob('/var/*/apt*/*/*_*'))"
    assert python(engine, built.digest, code) == "[]"
    assert built.system.packages["libnuma1"].startswith("2.") and built.system.distribution == "debian"
    stack.set("image.toml", "image", "env", {"OTHER": "1"})
    assert stack.build(engine, engine.arch).system == built.system


@pytest.mark.slow
def test_the_engines_own_builder_is_the_same_by_name(stack, engine):
    built = stack.build(engine, engine.arch, BuildOptions(builder="default"))
    assert built.system == stack.build(engine, engine.arch).system
    assert python(engine, built.digest, "import sglang; print(sglang.__version__)") == "0.5.22"


@pytest.mark.slow
def test_a_base_that_does_not_fit_the_lock_is_refused(stack, engine):
    lock = stack.lock("amd64")
    other = lock.model_copy(update={"target": lock.target.model_copy(update={"python": "3.12"})})
    with pytest.raises(BadInput, match=r"does not fit the lock: it has Python 3\.11"):
        build_lock(stack.project, other, engine, BuildOptions(base=stack.base))
