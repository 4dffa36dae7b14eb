"""Whole releases of the small stack, on a real engine and a real registry."""

import base64
import gzip
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import zstandard

from builder.engine.containers import ContainerConfig, run
from builder.host.base import pull
from builder.images import loading, transfer
from builder.images.stored import StoredImage
from builder.registry.client import Registry
from builder.registry.reference import Reference
from builder.spec.target import host_arch
from tests.helpers.advisories import advisory
from tests.helpers.cli import gpubake
from tests.helpers.programs import program, put_on_path
from tests.helpers.registries import Front, log_in
from tests.helpers.registry import PASSWORD, USER, closed_port
from tests.helpers.stand_ins import GITLAB, StandIn

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("engine")]

TAG = "v0.5.22-cu130"
NATIVE = ("--arch", host_arch(), "--gpu", "none")
OTHER_ARCH = "arm64" if host_arch() == "amd64" else "amd64"


def release(stack, repository, *flags, status=0):
    result = stack.run("release", "--repository", repository, *flags)
    assert result.exit_code == status, result.stderr
    return result


def started(stack, repository, *flags):
    """The real command, in a process group of its own."""
    command = [sys.executable, "-m", "builder", "-C", stack.folder, "release", "--repository", repository]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*command, *flags], text=True, process_group=0, **pipes)


def tags(repository):
    """Every tag, with its digest."""
    name = Reference.parse(repository)
    return {tag: Registry().manifest(name.tagged(tag)).digest for tag in Registry().tags(name)}


def crane(*arguments):
    return subprocess.run([program("crane"), *arguments], capture_output=True, text=True, check=True).stdout


def document(stack, name, tag=TAG):
    text = (stack.folder / "build/release" / tag / name).read_text()
    return json.loads(text) if name.endswith(".json") else text


def relock(stack, body):
    stack.add_sglang(body=body)
    shutil.rmtree(stack.constraints / "locks", ignore_errors=True)


@pytest.mark.slow
def test_two_engines_are_joined_into_one_index(stack, registry, engine, second_engine, tmp_path):
    repository = f"{registry.host}/team/sglang"
    plan = release(stack, repository, "--dry-run").stdout
    assert [line.split()[1] for line in plan.splitlines() if line.startswith("  tag")] == [
        f"{repository}:{TAG}",
        f"{repository}:{TAG}-gb200",
    ]
    assert not (stack.constraints / "locks").exists()

    parts = tmp_path / "parts"
    contexts = ("--context", "amd64=second", "--no-tag", "--output")
    release(stack, repository, "--arch", "amd64", *contexts, parts / "one")
    assert "no part for v0.5.22-cu130-arm64" in release(stack, repository, "--join", parts, status=1).stderr
    release(stack, repository, "--arch", "arm64", *contexts, parts / "two")
    assert tags(repository) == {}
    ran_there = second_engine.docker("events", "--since=1h", "--until=0s", doing="list the events")
    assert "container start" in ran_there
    assert "was pushed to" in release(stack, f"{repository}-other", "--join", parts, status=2).stderr

    printed = release(stack, repository, "--join", parts, "--mirror-base").stdout.split()
    assert printed == [
        f"{repository}:{t}@{crane('digest', f'{repository}:{t}').strip()}" for t in (TAG, f"{TAG}-gb200")
    ]
    crane("validate", "--fast", "--remote", f"{repository}:{TAG}")
    index = json.loads(crane("manifest", f"{repository}:{TAG}"))
    record = document(stack, "record.json")
    assert index["mediaType"] == "application/vnd.oci.image.index.v1+json"
    assert {each["platform"]["architecture"]: each["digest"] for each in index["manifests"]} == {
        image["target"]["arch"]: image["digest"] for image in record["images"]
    }
    assert len(index["manifests"]) == 2

    for image in record["images"]:
        arch, digest = image["target"]["arch"], image["digest"]
        assert image["checks"]["imports"] == "passed"
        assert (image["via"], image["buildkit"]) == ("wheels", "")
        system = json.loads(crane("manifest", f"{repository}@{image['system']['digest']}"))
        inside = {each["platform"]["architecture"] for each in system.get("manifests", ())}
        assert inside == ({OTHER_ARCH, host_arch()} if arch == OTHER_ARCH else set())
        assert image["system"]["digest"] in tags(repository).values()
        layers = json.loads(crane("manifest", f"{repository}@{digest}"))["layers"]
        assert {layer["mediaType"] for layer in layers} == {"application/vnd.oci.image.layer.v1.tar+gzip"}
        listed, _ = json.loads(crane("manifest", f"{repository}:{digest.replace(':', '-')}"))["manifests"]
        attached = json.loads(crane("manifest", f"{repository}@{listed['digest']}"))
        assert attached["subject"]["digest"] == digest
        bom = json.loads(crane("blob", f"{repository}@{attached['layers'][0]['digest']}"))
        assert bom == document(stack, f"sbom-{arch}.cdx.json")
        versions = {each["name"]: each["version"] for each in bom["components"]}
        assert (versions["torch"], versions["libc6"]) == ("2.14.1", image["system"]["packages"]["libc6"])
    base = crane("digest", stack.base).strip()
    assert tags(repository)[f"base-{base[7:19]}"] == base

    assert "0.3.13.post1" in document(stack, "notes.md")
    assert "0.3.7.post2" in document(stack, "notes.md", f"{TAG}-gb200")
    pinned = f"{repository}@{record['digest']}"
    pull(engine, pinned, OTHER_ARCH)
    try:
        code = "import platform, sglang; print(platform.machine(), sglang.__version__)"
        outcome = run(
            engine,
            ContainerConfig(image=pinned, arch=OTHER_ARCH, command=["python", "-c", code], seconds=120),
        )
    finally:
        engine.remove_image(pinned)
    assert outcome.stdout.split() == ["aarch64" if OTHER_ARCH == "arm64" else "x86_64", "0.5.22"]

    # One command finds all of it done.
    before = tags(repository)
    assert release(stack, repository, "--context", "amd64=second").stdout.split() == printed
    assert tags(repository) == before


@pytest.mark.slow
def test_a_failing_check_or_another_image_moves_no_tag(stack, registry, tmp_path):
    repository = f"{registry.host}/sglang"
    release(stack, repository, *NATIVE)
    before = tags(repository)
    assert "it has" in release(stack, repository, status=1).stderr
    assert "compression" in release(stack, repository, *NATIVE, "--compression", "zstd", status=1).stderr

    stack.break_import()
    refused = release(stack, repository, *NATIVE, status=1).stderr
    assert "built from another lock" in refused
    assert "Building" not in refused
    assert "--force" in release(stack, repository, *NATIVE, "--dry-run", status=1).stderr
    failed = json.loads(release(stack, repository, *NATIVE, "--force", "--json", status=1).stdout)
    assert failed["releases"] == []
    assert any(f["severity"] == "error" and "libabsent.so.1" in str(f) for f in failed["findings"])
    parts = stack.folder / "build/release"
    assert (
        "has not passed" in release(stack, repository, *NATIVE, "--force", "--join", parts, status=1).stderr
    )
    assert tags(repository) == before

    relock(stack, "")
    release(stack, repository, *NATIVE, "--force", "--compression", "zstd")
    assert tags(repository)[TAG] != before[TAG]


@pytest.mark.slow
def test_a_skip_holds_the_tag_back_until_the_constraints_explain_it(stack, registry):
    repository, parts = f"{registry.host}/sglang", stack.folder / "build/release"
    stack.set(
        "smoke.toml", "smoke", "kernels", {"later": {"package": "torch", "versions": ">=9", "code": "pass"}}
    )
    assert "jit: no entry point is known for torch" in release(stack, repository, *NATIVE, status=1).stderr
    assert "has skipped checks" in release(stack, repository, *NATIVE, "--join", parts, status=1).stderr
    assert tags(repository) == {}

    stack.set("checks.toml", "checks", "skips", [{"check": "jit", "package": "torch", "reason": "too old"}])
    [path] = parts.glob("*.part.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"checks": {}, "findings": []}))
    assert "Building" not in release(stack, repository, *NATIVE, "--join", parts).stderr
    [image] = document(stack, "record.json")["images"]
    assert [image["checks"][name] for name in ("imports", "serve", "jit")] == ["passed", "passed", "skipped"]
    assert "(expected: too old)" in document(stack, "notes.md")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["no server", "needs a GPU"])
def test_skips_that_the_stack_explains_hold_nothing_back(stack, registry, kind):
    if kind == "no server":
        (stack.constraints / "smoke.toml").unlink()
        stack.set("checks.toml", "checks", "programs", {})
    else:
        obstacle = {"arch": host_arch(), "error": "no CPU operators", "reason": "it has none"}
        stack.set("smoke.toml", "smoke", "serve", "obstacles", [obstacle])
        stack.set("smoke.toml", "smoke", "serve", "command", ["{python}", "-c", "exit('no CPU operators')"])
        stack.set("smoke.toml", "smoke", "gpu-imports", {"sglang": ["sglang.launch_server"]})
        stack.set("smoke.toml", "smoke", "tried", {"release": ">=9"})
    release(stack, f"{registry.host}/sglang", *NATIVE)
    [image] = document(stack, "record.json")["images"]
    skipped = {each["check"] for each in image["findings"] if each.get("expected")}
    assert skipped == {"serve", "jit", "recipe" if kind == "no server" else "imports"}
    assert image["checks"]["serve"] == "skipped"


def test_no_base_is_bootstrapped_unasked(stack, registry):
    stack.set("bases.toml", "bases", "debian12", "reference", f"127.0.0.1:{closed_port()}/debian:12")
    stack.set("bases.toml", "bases", "debian12", "bootstrap", "bookworm")
    said = release(stack, f"{registry.host}/sglang", *NATIVE, status=3).stderr
    assert "cannot find the base" in said
    assert "stand-in" not in said


@pytest.mark.slow
def test_the_registry_dies_in_the_middle_of_a_push(stack, registry):
    with Front(registry.host) as front:
        repository = f"{front.host}/sglang"

        def die(request):
            pushed_system = any(each.startswith("PUT") and "/manifests/" in each for each in front.requests)
            if pushed_system and request.command == "PUT" and "/blobs/uploads/" in request.path:
                registry.stop()

        front.intercept = die
        assert "does not answer" in release(stack, repository, *NATIVE, status=3).stderr
        front.intercept = None
        registry.start()
        assert tags(repository) == {}
        release(stack, repository, *NATIVE)
        crane("validate", "--fast", "--remote", f"{repository}:{TAG}")


@pytest.mark.slow
def test_a_kill_before_or_between_tags_is_finished_by_a_rerun(stack, registry):
    flags = (*NATIVE, "--tag", TAG, "--tag", "second", "--tag", "third")
    with Front(registry.host) as front:
        repository = f"{front.host}/sglang"

        def kill_at(moment):
            ready = threading.Event()

            def intercept(request):
                if moment(request) and ready.wait(10):
                    os.killpg(process.pid, signal.SIGKILL)
                    front.intercept = None
                    return True
                return False

            front.intercept = intercept
            process = started(stack, repository, *flags)
            ready.set()
            stderr = process.communicate(timeout=300)[1]
            assert process.returncode == -signal.SIGKILL, stderr

        kill_at(lambda request: request.command == "PUT" and "/manifests/" in request.path)
        assert tags(repository) == {}
        kill_at(lambda request: request.command == "PUT" and request.path.endswith("/second"))
        half = tags(repository)
        assert {TAG, "second", "third"} & half.keys() == {TAG}

        shutil.rmtree(stack.folder / "build")  # The rerun may be on another machine.
        again = release(stack, repository, *flags).stderr
        assert "Building" not in again
        assert [tags(repository)[tag] for tag in (TAG, "second", "third")] == [half[TAG]] * 3


@pytest.mark.slow
def test_with_immutable_tags_one_of_two_releases_that_race_wins_whole(stack, registry):
    stack.lock(host_arch(), gpu="none")
    both, arrivals = threading.Barrier(2), itertools.count()
    with Front(registry.host) as front:
        repository = f"{front.host}/sglang"

        gitlab = StandIn(GITLAB, knows_our_types=False)

        def intercept(request):  # Both have seen the first tag free before either sets it.
            if request.command == "PUT" and request.path.endswith("/one") and next(arrivals) < 2:
                both.wait(600)
            return gitlab(request)

        front.intercept = intercept
        flags = (*NATIVE, "--tag", "one", "--tag", "two", "--compression")
        rivals = [
            started(stack, repository, *flags, kind, "--output", stack.folder / kind)
            for kind in ("zstd", "gzip")
        ]
        outcomes = {each.returncode: said for each in rivals if (said := each.communicate(timeout=300))}
        assert sorted(outcomes) == [0, 1], outcomes
        assert "does not let it move" in outcomes[1][1]
        assert outcomes[0][1].index("does not know application/vnd.gpubake") < outcomes[0][1].index("Pushing")
        won = outcomes[0][0].strip().partition("@")[2]
        assert [tags(repository)[tag] for tag in ("one", "two")] == [won, won]
        assert len(list(stack.folder.glob("*/one/record.json"))) == 1


@pytest.mark.slow
def test_parts_made_with_no_engine_are_checked_and_tagged_by_the_join(
    stack, registry, engine, tmp_path, monkeypatch
):
    with Front(registry.host) as front:
        repository = f"{front.host}/sglang"
        first = release(stack, repository, *NATIVE).stdout.strip()
        relock(stack, "second = True")
        sent, load = [], loading.archive

        def archive(image, name="", without=()):
            sent.append([each.digest for each in image.blobs if each.digest not in without])
            return load(image, name, without)

        # At the join, the engine and the cache have the first release, and lack the second.
        monkeypatch.setattr(loading, "archive", archive)
        old = StoredImage.of(transfer.from_registry(Reference.parse(first), _only_image(first)))
        elsewhere = shutil.copytree(stack.constraints, tmp_path / "another folder/constraints").parent
        with monkeypatch.context() as pod:
            pod.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "empty"))
            pod.setenv("GPUBAKE_ENGINE", "system")
            pod.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
            made = gpubake("-C", elsewhere, "release", "--repository", repository, *NATIVE, "--no-tag")
        assert made.exit_code == 0 and "Reusing the system image" in made.stderr, made.output
        with loading.loaded(engine, old):
            front.requests.clear()
            release(stack, repository, *NATIVE, "--join", elsewhere / "build/release", "--tag", "second")
        [image] = document(stack, "record.json", "second")["images"]
        assert [image["checks"][name] for name in ("imports", "serve")] == ["passed", "passed"]
        layers = [each.digest for each in _only_image(f"{repository}:second").layers]
        new = [each for each in layers if each not in {blob.digest for blob in old.blobs}]
        fetched = [each for each in layers if f"GET /v2/sglang/blobs/{each}" in front.requests]
        assert len(new) == 2 and sent[-1] == fetched == new
        assert engine.image(image["digest"]) is None

        again = release(stack, repository, *NATIVE, "--no-tag", "--no-cache").stdout.strip()
        assert again == made.stdout.strip()


def _only_image(reference):
    return Registry().image(Reference.parse(reference)).manifest


@pytest.mark.slow
def test_a_release_via_the_dockerfile_is_verified_that_way(stack, registry, engine):
    repository, cache = f"{registry.host}/sglang", f"{registry.host}/cache"
    released = release(stack, repository, *NATIVE, "--via", "dockerfile", "--cache-to", cache).stdout.strip()
    assert f"cache-{TAG}-{host_arch()}" in tags(cache)
    [image] = document(stack, "record.json")["images"]
    assert (image["via"], image["buildkit"]) == ("dockerfile", engine.builder().buildkit)
    assert "--via" in release(stack, repository, *NATIVE, status=1).stderr
    verified = stack.run("release", "--verify", released)
    assert (verified.exit_code, verified.stdout.split()[-1]) == (0, "reproduced"), verified.output


@pytest.mark.slow
def test_a_nightly_is_compared_with_the_release_and_verified(stack, registry, tmp_path, monkeypatch):
    repository, nightly = f"{registry.host}/sglang", "nightly-dev-cu13-20260304-0123abcd"
    release(stack, repository, *NATIVE)
    wheel = shutil.move(stack.add_sglang("0.5.23.dev1"), tmp_path)
    assert "--revision" in release(stack, repository, *NATIVE, "--wheel", wheel, status=2).stderr
    flags = ("--wheel", wheel, "--revision", "0123ABCDEF", "--date", "2026-03-04")
    assert f":{nightly}@" in release(stack, repository, *NATIVE, *flags).stdout
    notes = document(stack, "notes.md", nightly)
    assert (
        notes.index("## GPU stack")
        < notes.index("`0.5.22` → **`0.5.23.dev1`**")
        < notes.index(f"since {TAG}")
    )

    before = tags(repository)
    monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path / "empty"))
    assert "--wheel" in stack.run("release", "--verify", f"{repository}:{nightly}").stderr
    verified = stack.run("release", "--verify", f"{repository}:{nightly}", "--wheel", wheel)
    assert (verified.exit_code, verified.stdout.split()[-1]) == (0, "reproduced"), verified.output
    assert tags(repository) == before


@pytest.mark.slow
def test_verify_names_the_layer_and_the_file_that_were_tampered_with(stack, registry):
    repository = f"{registry.host}/sglang"
    client = Registry()
    image = client.image(Reference.parse(release(stack, repository, *NATIVE, "--compression", "zstd").stdout))
    layers = list(image.manifest.layers)
    for number in reversed(range(len(layers))):
        data = zstandard.ZstdDecompressor().stream_reader(client.blob(image.reference, layers[number])).read()
        if b"def main(): pass\n" in data:
            break
    changed = zstandard.compress(data.replace(b"def main(): pass\n", b"def main(): 1234\n"))
    layers[number] = client.put_blob(image.reference, changed, layers[number].media_type)
    content = image.manifest.content.model_copy(update={"layers": tuple(layers)})
    client.put_manifest(image.reference.tagged("tampered"), image.manifest.of(content))

    result = stack.run("release", "--verify", f"{repository}:tampered", "--json")
    assert result.exit_code == 1, result.stderr
    report = json.loads(result.stdout)
    assert report["images"][0]["rebuilt"] == image.manifest.digest
    [finding] = report["findings"]
    assert f"layer {number + 1} of {len(layers)}" in finding["message"]
    assert finding["files"] == ["/opt/sglang/lib/python3.11/site-packages/sglang/__init__.py"]


@pytest.mark.slow
def test_passwords_are_used_and_kept_nowhere(stack, locked_registry, docker_config, monkeypatch):
    repository, index_password = f"{locked_registry.host}/sglang", "index-secret-5Rk"
    stack.index.credentials = f"reader:{index_password}"
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", stack.index.url.replace("//", f"//{stack.index.credentials}@"))
    relock(stack, f"unique = {repository!r}")  # So that this layer is really downloaded.
    said = [release(stack, repository, *NATIVE, status=3).output]
    assert f"docker login {locked_registry.host}" in said[0]
    log_in(docker_config, locked_registry.host, USER, f"wrong-{PASSWORD}")
    said.append(release(stack, repository, *NATIVE, status=3).output)
    log_in(docker_config, locked_registry.host, USER, PASSWORD)
    released = release(stack, repository, *NATIVE, "--json")
    said.append(released.output)
    assert TAG in crane("ls", repository).split()

    def unpacked(path):
        data = path.read_bytes()
        if data.startswith(b"\x28\xb5\x2f\xfd"):
            return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    files = [path for top in (locked_registry.storage, stack.folder) for path in Path(top).rglob("*")]
    everything = [*map(str.encode, said), *(unpacked(path) for path in files if path.is_file())]
    pairs = (stack.index.credentials, f"{USER}:{PASSWORD}")
    secrets = [index_password.encode(), PASSWORD.encode(), *(base64.b64encode(p.encode()) for p in pairs)]
    assert any(b"def main(): pass" in data for data in everything)
    assert any(b'"created_by"' in data for data in everything)
    assert [secret for secret in secrets if any(secret in data for data in everything)] == []


@pytest.mark.slow
def test_an_audited_release_passes_once_its_lock_is_repaired(stack, registry, tmp_path, monkeypatch):
    put_on_path(monkeypatch, "osv-scanner")
    repository, database = f"{registry.host}/sglang", ("--database", folder := tmp_path / "osv")
    stack.lock(host_arch(), gpu="none")
    stack.index.add("tinydep", "1.1")
    advisory(folder, "TEST-1", "tinydep", "1.1")
    advisory(folder, "TEST-2", "glibc", "99", ecosystem="Debian:12")
    refused = release(stack, repository, *NATIVE, "--audit", *database, status=1).stderr
    assert "tinydep 1.0 has TEST-1" in refused and "Building" not in refused
    assert stack.run("audit", *NATIVE, *database, "--fix").exit_code == 0
    assert "libc6" in release(stack, repository, *NATIVE, "--audit", *database, status=1).stderr
    assert tags(repository) == {}

    advisory(folder, "TEST-2", "glibc", "2.30", ecosystem="Debian:12")
    release(stack, repository, *NATIVE, "--audit", *database)
    assert document(stack, "record.json")["images"][0]["checks"]["audit"] == "passed"
    components = {
        each["name"]: each for each in document(stack, f"sbom-{host_arch()}.cdx.json")["components"]
    }
    assert components["tinydep"]["version"] == "1.1" and "upstream=glibc" in components["libc6"]["purl"]
