"""The stages of a source tree's build, and the script that runs in the last of them."""

import os
import time

import pytest

from builder.dockerfile import source_tool, sources
from tests.helpers.trees import Tree, pyproject


@pytest.fixture
def stages(unbuilt_stack, tmp_path):
    """Returns the Dockerfile's stages by name, for a tree with these build requirements."""
    for name, requires in (("backend", ["tinydep"]), ("setuptools-rust", [])):
        unbuilt_stack.index.add(name, "1", requires=requires)

    def render(build, *arguments):
        text = pyproject("sglang", "0.5.22", ["torch", "sglang-kernel"], build)
        tree = Tree(tmp_path / "tree", {"pyproject.toml": text})
        result = unbuilt_stack.run("render", "--stdout", "--source", tree.root, *arguments)
        assert result.exit_code == 0, result.stderr
        return {each.split()[2]: each for each in result.stdout.split("\nFROM ")[1:] if " AS " in each}

    return render


def test_the_stack_is_not_part_of_a_build_that_does_not_require_it(stages):
    found = stages(["backend", "setuptools-rust", "torch"])
    assert "toolchain" not in found
    assert "--from=layer-" not in found["build-sglang"]
    assert "--network=none" in found["build-sglang"]
    assert 'gpubake.source.sglang="sha256:' in found["image"]
    assert "image.revision" not in found["image"]


def test_rust_brings_a_toolchain_and_large_requirements_come_from_the_images_layers(stages, monkeypatch):
    monkeypatch.setattr(sources, "_SHARED_ABOVE_BYTES", 0)
    found = stages(["setuptools-rust", "torch"], "--without-rule", "rust-too-old")
    assert "-- cargo" in found["toolchain"]
    assert found["build-sglang"].startswith("toolchain ")
    assert "--from=layer-torch" in found["build-sglang"]
    assert "--from=layer-kernels" not in found["build-sglang"]
    assert f"target={source_tool.CARGO_CACHE}" in found["build-sglang"]


def test_only_a_file_whose_content_changed_looks_new_to_cargo(tmp_path, monkeypatch):
    monkeypatch.setattr(source_tool, "SOURCE", tmp_path / "source")
    tree = Tree(source_tool.SOURCE, {"same.rs": "1", "changed.rs": "1"})
    paths = [tree.root / "same.rs", tree.root / "changed.rs"]

    def dates_at(now):
        monkeypatch.setattr(time, "time_ns", lambda: now * 10**9)
        for path in paths:
            os.utime(path, (0, 0))
        source_tool.date_by_content(list(map(str, paths)), tmp_path / "dates.json")
        return [path.stat().st_mtime for path in paths]

    assert dates_at(10) == [10, 10]
    tree.write({"changed.rs": "2"})
    assert dates_at(20) == [10, 20]
    tree.write({"changed.rs": "1"})
    assert dates_at(30) == [10, 30]
