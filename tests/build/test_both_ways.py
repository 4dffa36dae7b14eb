"""The writer and the Dockerfile make the same image, and an engine is sent only what it lacks."""

from importlib.resources import files
from unittest.mock import Mock

import pytest

from builder.build.options import BuildOptions
from builder.images import loading
from builder.layers import finish
from builder.resolve.options import LockOptions
from tests.helpers.layers import entries
from tests.helpers.stack import SITE
from tests.helpers.stack_probe import python

pytestmark = pytest.mark.engine


@pytest.mark.slow
def test_both_ways_give_the_same_files_modes_links_and_settings(stack, engine, monkeypatch):
    parts = {
        "parts/__init__.py": "names = {'a', 'b', '.'}\n",
        "parts/__pycache__/old.cpython-39.pyc": "stale",
        "parts/empty/": "",
        "parts_a-1.0.data/scripts/tool": "#!python\nprint(1)\n",
        "parts_a-1.0.data/headers/parts.h": "",
        "parts_a-1.0.data/data/share/parts.1": "manual",
        "both.py": "origin = 'parts'",
    }
    stack.index.add("parts-a", "1.0", files=parts, scripts={"parts": "parts:Main.run"})
    stack.index.add("winner", "1.0", files={"both.py": "origin = 'winner'"})
    rule = '{ id = "both", reason = "a test", winner = { package = "winner", paths = "both.py" } }'
    stack.write("more.toml", f"rules = [{rule}]")
    stack.index.add("pip", "1.0", scripts={"pip": "pip:main", "pip3": "pip:main"})
    stack.require("parts-a", "winner", "pip")
    stack.set("image.toml", "image", "links", {"/usr/lib/{machine}-linux-gnu/libx.so": "{site-packages}/x"})
    stack.set("image.toml", "image", "workdir", "/work/here")
    stack.set("image.toml", "image", "user", "1000")

    spies = {
        name: Mock(wraps=getattr(finish, name))
        for name in ("give_up", "privatize", "add_links", "update_records")
    }
    for name, spy in spies.items():
        monkeypatch.setattr(finish, name, spy)
    written, built = (
        stack.build(engine, "arm64", BuildOptions(via=via, load=False, no_cache=True)).stored
        for via in ("wheels", "dockerfile")
    )
    # BuildKit adds an empty layer for WORKDIR.
    ours, theirs = (list(filter(None, map(entries, each.blobs[1:]))) for each in (written, built))
    assert ours == theirs
    assert written.settings == {
        name: value for name, value in built.settings.items() if name != "ArgsEscaped"
    }
    found = entries(*written.blobs[1:])
    assert found[f"{SITE}/both.py"][2] == b"origin = 'winner'" and "/usr/lib/libcudart.so.13" in found
    assert "/opt/sglang/bin/pip3.11" in found
    assert [path for path in found if "mooncake_transfer_engine.libs/libcudart-" in path]

    # The writer called the very file that the Dockerfile's layer.py imports.
    assert all(spy.called for spy in spies.values()) and stack.run("render", "--arch", "arm64").exit_code == 0
    folder = stack.folder / "dockerfiles/v0.5.22-cu130-gb200"
    assert (folder / "finish.py").read_text() == files("builder.layers").joinpath("finish.py").read_text()
    assert all(f"finish.{name}(" in (folder / "layer.py").read_text() for name in spies)


def test_an_engine_is_sent_only_the_layers_that_it_lacks(stack, engine, monkeypatch, tmp_path):
    first = stack.build(engine, engine.arch, gpu="none")
    stack.add_sglang(body=f"bumped = {str(tmp_path)!r}")
    stack.lock(engine.arch, LockOptions(upgrade=("sglang",)), gpu="none")
    sent, load = [], loading.load_archive

    def counted(engine, archive, name):
        sent.append(b"".join(archive))
        return load(engine, iter(sent[-1:]), name)

    monkeypatch.setattr(loading, "load_archive", counted)
    bumped = stack.build(engine, engine.arch, gpu="none")
    assert len(sent) == 1 and len(sent[0]) < 50_000 < first.image.blobs[0].size
    assert python(engine, bumped.digest, "import sglang; print(sglang.bumped)") == str(tmp_path)
