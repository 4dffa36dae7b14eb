import io
import json
import tarfile
import tomllib

import pytest

from builder.engine import containers
from builder.engine.buildx import BuildRequest, run_build, store_exporter
from builder.engine.engine import Engine
from builder.errors import BadInput
from builder.host.base import pin_base, probe_base, temporarily_pulled
from builder.host.bases_lock import BasesLock
from builder.host.connect import connect
from builder.host.private import PrivateEngine
from builder.registry import transport
from builder.registry.client import Busy, NotFound, Unreachable
from builder.registry.reference import Reference
from builder.spec.project import Project
from builder.spec.target import Base
from tests.helpers.bases import put_image, put_index
from tests.helpers.registries import Front
from tests.helpers.registry import closed_port
from tests.helpers.stack import SmallStack, derive

pytestmark = pytest.mark.engine


@pytest.fixture
def project(tmp_path, index):
    return Project(SmallStack(tmp_path / "project", index).folder)


def declared(reference, **more):
    return Base(reference=reference, glibc="2.36", python="3.11", **more)


def publish(registry, content, arches=("amd64", "arm64"), name="base:1"):
    tree = io.BytesIO()
    with tarfile.open(fileobj=tree, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(content))
    reference = Reference.parse(f"{registry.host}/{name}")
    return put_index(reference, [put_image(reference, tree.getvalue(), arch) for arch in arches])


def build(engine, folder, dockerfile, **more):
    (folder / "Dockerfile").write_text(dockerfile)
    platform, network = f"linux/{engine.arch}", engine.build_network
    described = BuildRequest(
        context=folder, platform=platform, output=store_exporter(engine, "zstd"), network=network, **more
    )
    return run_build(engine, described, doing="build")


@pytest.fixture
def as_if_remote(monkeypatch):
    """The loopback registry's digests are recorded as a real registry's would be."""
    monkeypatch.setattr(BasesLock, "_path", lambda bases, _: bases.committed)


def test_the_first_digest_is_recorded_and_stands_when_the_tag_moves(engine, project, registry, as_if_remote):
    first, base = publish(registry, "first"), declared(f"{registry.host}/base:1")
    assert (
        pin_base(engine, BasesLock.of(project), base, "arm64", bootstrap=False).reference
        == f"{base.reference}@{first}"
    )
    record = project.constraints / "bases.lock"
    assert tomllib.loads(record.read_text()) == {"format": 1, "digests": {base.reference: first}}

    second = publish(registry, "second")
    assert pin_base(engine, BasesLock.of(project), base, "amd64", bootstrap=False).digest == first
    record.write_bytes(b"\xef\xbb\xbf" + record.read_bytes().replace(b"\n", b"\r\n"))
    registry.stop()
    assert pin_base(engine, BasesLock.of(project), base, "amd64", bootstrap=False).digest == first
    registry.start()
    record.unlink()
    assert pin_base(engine, BasesLock.of(project), base, "amd64", bootstrap=False).digest == second


def test_a_loopback_digest_stays_out_of_committed_files(engine, project, registry):
    digest = publish(registry, "first")
    pin_base(engine, BasesLock.of(project), declared(f"{registry.host}/base:1"), "amd64", bootstrap=False)
    assert digest in (project.build / "bases.lock").read_text()
    assert not (project.constraints / "bases.lock").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("format = 2", "upgrade gpubake"), ('[digests]\nx = "sha256:12"', r"bases\.lock:2"), ("<<<<<<<", ":1")],
)
def test_a_record_that_cannot_be_read_is_refused_and_kept(
    engine, project, registry, as_if_remote, text, message
):
    (project.constraints / "bases.lock").write_text(text)
    with pytest.raises(BadInput, match=message):
        pin_base(engine, BasesLock.of(project), declared(f"{registry.host}/base:1"), "amd64", bootstrap=True)
    assert (project.constraints / "bases.lock").read_text() == text


def test_a_base_costs_one_get_of_a_manifest_for_each_digest(engine, project, registry):
    publish(registry, "first")
    with Front(registry.host) as front:
        base = declared(f"{front.host}/base:1")
        for _ in range(2):
            pin_base(engine, BasesLock.of(project), base, "amd64", bootstrap=False)
            (project.build / "bases.lock").unlink()
    assert [request.split()[0] for request in front.requests] == ["HEAD", "GET", "HEAD"]


def test_a_base_on_docker_hub_comes_from_the_engines_mirror(engine, project, registry, monkeypatch):
    digest = publish(registry, "first", name="library/mirrored:1")
    assert engine.mirrors == (engine.info["RegistryConfig"]["Mirrors"] or [])
    monkeypatch.setitem(engine.info["RegistryConfig"], "Mirrors", [f"http://{registry.host}/"])
    monkeypatch.setattr(Engine, "is_local", True)
    with Front(registry.host) as hub:
        monkeypatch.setattr(transport, "HUB_URL", f"http://{hub.host}")
        pinned = pin_base(engine, BasesLock.of(project), declared("mirrored:1"), "amd64", bootstrap=False)
    assert (pinned.reference, pinned.origin, hub.requests) == (f"mirrored:1@{digest}", "registry", [])
    monkeypatch.setattr(Engine, "is_local", False)
    assert engine.mirrors == []


@pytest.mark.parametrize(("status", "recorded"), [(429, False), (429, True), (503, False)])
def test_a_busy_registry_is_not_fatal_if_the_engine_has_the_base(
    engine, project, registry, tmp_path, caplog, status, recorded
):
    digest = publish(registry, tmp_path.name)
    with Front(registry.host) as front:
        base, bases = declared(f"{front.host}/base:1"), BasesLock.of(project)
        reference = Reference.parse(base.reference)
        if recorded:
            reference = reference.pinned(bases.record(reference, digest))
        with temporarily_pulled(engine, reference, engine.arch):
            front.intercept = lambda request: request.command == "GET" and request.answer(status)
            pinned = pin_base(engine, bases, base, engine.arch, bootstrap=False)
            assert pinned.origin == "local" and f"answers {status}" in caplog.text
            engine.remove_image(build(engine, tmp_path, f"FROM {pinned.reference}\nLABEL built=1\n"))
        with pytest.raises(Busy, match="cannot find the base"):
            pin_base(engine, bases, base, engine.arch, bootstrap=False)


def test_a_registry_that_answers_no_is_not_bootstrapped_around(engine, project, registry):
    base = declared(f"{registry.host}/base:1", bootstrap="bookworm")
    with pytest.raises(NotFound, match="is not in the registry"):
        pin_base(engine, BasesLock.of(project), base, "amd64", bootstrap=True)
    publish(registry, "first", ["amd64"])
    with pytest.raises(NotFound, match="no image for arm64; it has amd64"):
        pin_base(engine, BasesLock.of(project), base, "arm64", bootstrap=True)


@pytest.mark.slow
def test_with_no_registry_the_base_is_bootstrapped_and_built_on_by_digest(
    engine, project, as_if_remote, caplog, tmp_path
):
    base = declared(f"127.0.0.1:{closed_port()}/debian:12", bootstrap="bookworm")
    with pytest.raises(Unreachable, match="cannot find the base"):
        pin_base(engine, BasesLock.of(project), base, engine.arch, bootstrap=False)
    pinned = pin_base(engine, BasesLock.of(project), base, engine.arch, bootstrap=True)
    assert (pinned.origin, pinned.suite) == ("stand-in", "bookworm")
    assert "does not answer" in caplog.text
    assert "a stand-in from the package mirror" in caplog.text
    assert not list(project.root.rglob("bases.lock"))
    checks = (
        'test -z "$(dpkg --audit)" && apt-get check && getent passwd _apt && test -L /bin && ! test -e /debs'
    )
    checks += " && grep -q 'debian-security bookworm-security' /etc/apt/sources.list"
    engine.remove_image(build(engine, tmp_path, f"FROM {pinned.reference}\nRUN {checks}\n"))


@pytest.mark.slow
def test_the_cached_stand_in_has_one_digest_in_every_engine(engine, second_engine, project, caplog):
    base = declared(f"127.0.0.1:{closed_port()}/debian:12", bootstrap="bookworm")
    pinned = pin_base(engine, BasesLock.of(project), base, engine.arch, bootstrap=True)
    with caplog.at_level("INFO", "builder"):
        caplog.clear()
        again = pin_base(second_engine, BasesLock.of(project), base, engine.arch, bootstrap=True)
    assert "Bootstrapping" not in caplog.text
    assert second_engine.image(again.reference)["RootFS"] == engine.image(pinned.reference)["RootFS"]
    assert again.digest == pinned.digest or not engine.containerd_store


def test_an_undeclared_base_is_probed_once(engine, pulled, monkeypatch):
    nvcc = "#!/bin/sh\necho 'Cuda compilation tools, release 12.9, V12.9.86'\n"
    image = derive(engine, pulled, "COPY --chmod=755 nvcc /usr/local/cuda/bin/", {"nvcc": nvcc})
    name = "localhost/gpubake/probed:1"
    engine.client.api.tag(image, *name.split(":"))
    found = probe_base(engine, name, engine.arch)
    assert (found.glibc, found.python, found.cuda) == ("2.36", "3.11", "12.9")
    monkeypatch.delattr(containers, "run")
    assert probe_base(engine, name, engine.arch) == found
    engine.remove_image(name)


@pytest.mark.slow
def test_a_classic_image_store_builds_on_a_local_base(own_cache, project, import_tiny, monkeypatch, tmp_path):
    launch = PrivateEngine._launch

    def launch_classic(self):
        settings = json.loads((self.home / "daemon.json").read_text())
        (self.home / "daemon.json").write_text(json.dumps({**settings, "features": {}}))
        launch(self)

    monkeypatch.setattr(PrivateEngine, "_launch", launch_classic)
    engine = connect()
    assert engine.builder().classic
    image = import_tiny(engine, "localhost/mine:1")
    pinned = pin_base(
        engine, BasesLock.of(project), declared("localhost/mine:1"), engine.arch, bootstrap=False
    )
    assert (pinned.origin, pinned.digest) == ("local", image)
    import_tiny(engine, "localhost/mine:1", b"moved")
    built = build(engine, tmp_path, f'FROM {pinned.reference}\nRUN ["/tini", "--version"]\n')
    assert engine.image(built)["RootFS"]["Layers"][0] == engine.image(image)["RootFS"]["Layers"][0]
