"""What gpubake makes of a builder, of its caches, and of files that an engine cannot read."""

import io
import tarfile

import pytest

from builder.build.caches import beside
from builder.engine import ledger
from builder.engine.engine import parse_builder
from builder.engine.uploads import by_volume, tar_of
from builder.errors import BadInput, EngineError

TWO_NODES = """\
Name:   ci
Driver: remote

Nodes:
Name:      ci0
Status:    running
Platforms: linux/amd64*, linux/amd64/v2, linux/386

Name:      ci1
Status:    {}
Platforms: linux/arm64
"""
IMAGE = "sha256:" + "a" * 64


def test_a_builder_runs_only_if_every_node_does_and_is_not_given_the_engines_version():
    found = parse_builder(TWO_NODES.format("running"), "28.5.2", containerd_store=False)
    assert (found.name, found.buildkit, found.running, found.classic) == ("ci", "unknown", True, False)
    assert [arches[0] for arches in found.node_arches] == ["amd64", "arm64"]
    assert not parse_builder(TWO_NODES.format("inactive"), "28.5.2", containerd_store=False).running
    with pytest.raises(EngineError, match=r"(?s)the builder ci does not answer.*no route"):
        parse_builder(TWO_NODES.replace("Status:    {}", "Error: no route"), "28.5.2", containerd_store=True)


@pytest.mark.parametrize(
    ("cache", "second"),
    [
        ("r.example:5000/cache", ["type=registry,ref=r.example:5000/cache:latest-system"]),
        ("type=registry,ref=r.example/c:1,mode=max", ["type=registry,ref=r.example/c:1-system,mode=max"]),
        ('type=local,"dest=a,b"', ['type=local,"dest=a,b",tag=latest-system']),
        ("type=gha,scope=main", ["type=gha,scope=main-system"]),
        ("type=inline", []),
    ],
)
def test_the_system_image_has_a_cache_of_its_own(cache, second):
    assert list(beside((cache,), "system")) == second


def test_the_ledger_knows_the_engine_and_any_spelling_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path))
    ledger.note("here", IMAGE, "docker.io/library/app:1")
    assert ledger.own_names("here", IMAGE, ["app:1", "app:mine"]) == ["app:1"]
    assert ledger.own_names("there", IMAGE, ["app:1"]) is None


def test_files_and_folders_are_copied_into_as_few_volumes_as_cover_them(tmp_path):
    (tmp_path / "model/deep").mkdir(parents=True)
    (weights := tmp_path / "model/deep/weights").write_bytes(b"w" * 513)
    (script := tmp_path / "run.sh").touch(0o700)
    volumes = by_volume({"/mnt/run.sh": script, "/mnt/m": tmp_path / "model", "/data": weights.parent})
    assert volumes == {"/mnt": {"run.sh": script, "m/deep/weights": weights}, "/data": {"weights": weights}}
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_of(volumes["/mnt"])))) as tar:
        assert [(each.mode, each.size) for each in tar] == [(0o755, 0), (0o644, 513)]
    with pytest.raises(BadInput, match="inside a folder"):
        by_volume({"/run.sh": script})
