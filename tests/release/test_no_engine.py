"""`release --no-tag` and `release --verify` on a machine with no engine."""

import gzip
import json

import pytest

from builder.build.system import system_key, system_tag
from builder.registry.client import Registry
from builder.registry.manifest import Manifest, digest_of
from builder.registry.reference import Reference
from builder.release.record import read_parts
from builder.spec.checks import CHECKS
from builder.spec.fields import ARCHES
from builder.spec.target import host_arch
from tests.helpers.registries import layer_of
from tests.helpers.stack import SITE, VENV

NATIVE = ("--arch", host_arch(), "--gpu", "none")
LIVE = ("imports", "jit", "caches", "user", "serve")


@pytest.fixture
def release(stack, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_ENGINE", "system")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")

    def run(*flags, status=0):
        where = () if "--verify" in flags else ("--repository", f"{registry.host}/app")
        result = stack.run("release", *where, *flags)
        assert result.exit_code == status, result.output
        assert "emulation" not in result.stderr
        return result

    return run


def parts(stack):
    return read_parts([stack.folder / "build/release"])


def join_as_checked(stack, release, change=lambda part: None):
    """Tags the parts as if an engine had passed them."""
    for path in (folder := stack.folder / "build/release").glob("*.part.json"):
        part = json.loads(path.read_text()) | {"checks": dict.fromkeys(CHECKS, "passed"), "findings": []}
        change(part)
        path.write_text(json.dumps(part))
    arch = ("--arch", host_arch()) if len(parts(stack)) == 1 else ()
    return release("--join", folder, "--gpu", "none", *arch).stdout.strip()


def test_one_index_serves_both_architectures_and_no_tag_is_set(stack, release, registry):
    stack.set("checks.toml", "checks", "skips", [{"check": name, "reason": "any"} for name in LIVE])
    assert "pass --no-tag" in release("--system", stack.base, status=3).stderr
    done = release("--system", stack.base, "--no-tag", "--gpu", "none")
    made = parts(stack)
    assert done.stdout.split() == [part.reference for part in made]
    assert [(part.target.arch, part.via, part.buildkit) for part in made] == [
        (a, "wheels", "") for a in ARCHES
    ]
    assert all(part.checks["linkage"] == "passed" and len(part.unchecked) == len(LIVE) for part in made)
    assert {(part.system.distribution, part.system.version) for part in made} == {("debian", "12")}
    joining = ("--join", stack.folder / "build/release", "--gpu", "none")
    assert "lacks checks that cannot run here" in release(*joining, status=1).stderr
    assert "labels name no base" in release(*joining, "--mirror-base", status=2).stderr
    assert Registry().tags(Reference.parse(f"{registry.host}/app")) == []


def test_a_static_error_fails_the_job(stack, release):
    stack.set("checks.toml", "checks", "programs", {"absent-tool": "none"})
    assert "absent-tool" in release("--system", stack.base, "--no-tag", *NATIVE, status=1).stderr


@pytest.mark.slow
def test_each_architectures_own_system_image_is_enough(stack, release, registry):
    """As native jobs leave them: the foreign one has no Python for this machine."""
    client, base, spec = Registry(), Reference.parse(stack.base), stack.project.spec
    own = {arch: client.image(base, arch).reference for arch in ARCHES}
    flags = ("--no-tag", "--gpu", "none")
    named = release(*flags, *(f"--system={arch}={each}" for arch, each in own.items())).stdout

    repository = Reference.parse(f"{registry.host}/app")
    for arch, each in own.items():
        image = spec.image_for(stack.lock(arch, gpu="none").target)
        key = system_key(image, spec.bases["debian12"], client.digest(base), arch)
        client.put_manifest(repository.tagged(system_tag(arch, key)), client.manifest(each))
    found = release(*flags, "--no-cache")
    assert found.stdout == named and "Reusing the system image" in found.stderr

    released = join_as_checked(stack, release)
    stack.set("image.toml", "image", "packages", ["added-since-the-release"])
    verified = release("--verify", released).stdout.splitlines()
    assert verified == [f"{part.target.arch}: {part.digest} is reproduced" for part in parts(stack)]


@pytest.mark.slow
def test_verify_compares_the_files_of_an_image_from_an_earlier_version(stack, release):
    client = Registry()
    image = client.image(Reference.parse(release("--system", stack.base, "--no-tag", *NATIVE).stdout))
    launcher, record = f"{VENV}/bin/sglang", f"{SITE}/sglang-0.5.22.dist-info/RECORD"
    changed, removed = f"{SITE}/sglang/launch_server.py", f"{SITE}/torch/version.py"
    paths = (launcher, record, changed, f"{SITE}/torch/.wh.version.py")
    layer = layer_of({path[1:]: b"other" for path in paths})

    # Its layers are cut otherwise, and neither its history nor its record says that gpubake wrote them.
    layers, config = list(image.manifest.layers), {**image.config, "history": []}
    layers.insert(-1, client.put_blob(image.reference, gzip.compress(layer), layers[-1].media_type))
    config["rootfs"]["diff_ids"].insert(-1, digest_of(layer))
    content = image.manifest.content
    described = client.put_blob(image.reference, json.dumps(config).encode(), content.config.media_type)
    manifest = Manifest.of(content.model_copy(update={"layers": tuple(layers), "config": described}))
    client.put_manifest(image.reference.at(manifest.digest), manifest)

    def as_earlier(part):
        part["digest"] = manifest.digest
        del part["via"]

    released = join_as_checked(stack, release, as_earlier)
    note, *others = json.loads(release("--verify", released, "--json", status=1).stdout)["findings"]
    same, total = (int(word) for word in note["message"].split() if word.isdigit())
    assert "the digest cannot match" in note["why"] and same == total - 3 > 1000
    assert sorted((each["severity"], each["files"]) for each in others) == [
        ("error", [changed, removed]),
        ("warning", [launcher]),
        ("warning", [record]),
    ]


def test_verify_names_a_layer_and_a_setting_that_differ(stack, release):
    client = Registry()
    image = client.image(Reference.parse(release("--system", stack.base, "--no-tag", *NATIVE).stdout))
    content, layers = image.manifest.content, list(image.manifest.layers)
    layers[-2] = client.put_blob(
        image.reference, gzip.compress(layer_of({"own": b""})), layers[-2].media_type
    )
    image.config["config"]["Env"].append("ADDED=1")
    config = client.put_blob(image.reference, json.dumps(image.config).encode(), content.config.media_type)
    changed = Manifest.of(content.model_copy(update={"layers": tuple(layers), "config": config}))
    client.put_manifest(tag := image.reference.tagged("changed"), changed)

    report = json.loads(release("--verify", tag, "--json", status=1).stdout)
    assert report["images"] == [
        {"arch": host_arch(), "digest": changed.digest, "rebuilt": image.manifest.digest}
    ]
    layer, settings = report["findings"]
    assert f"layer {len(layers) - 1} of {len(layers)} (" in layer["message"] and "/own" in layer["files"]
    assert settings["why"] == "ENV ADDED: released '1', rebuilt None"

    def as_earlier(part):
        part["digest"] = changed.digest
        del part["via"]

    earlier = join_as_checked(stack, release, as_earlier)
    note, *others = json.loads(release("--verify", earlier, "--json", status=1).stdout)["findings"]
    assert "the digest cannot match" in note["why"]
    assert [each["severity"] for each in others if "/own" in each["files"]] == ["error"]
