"""An image that is loaded while it grows, on both of Docker's image stores."""

import json
import threading

import pytest

from builder.build import assembly
from builder.build.options import BuildOptions
from builder.errors import EngineError
from builder.images import blob_cache, loading
from builder.images.stored import StoredImage
from builder.layers.writer import Writer
from builder.spec.target import host_arch
from tests.helpers.stack_probe import python

pytestmark = pytest.mark.engine


@pytest.fixture(params=["engine", pytest.param("classic_engine", marks=pytest.mark.slow)])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def new_stack(stack, tmp_path):
    """No engine has the layers of its wheels."""
    stack.set("image.toml", "image", "venv", f"/opt/{tmp_path.parent.name}/{tmp_path.name}")
    return stack


@pytest.fixture
def image(new_stack, engine):
    return new_stack.build(engine, host_arch(), BuildOptions(load=False), gpu="none").stored


def lower(image, count):
    rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in image.layers[:count]]}
    config = image.config | {"rootfs": rootfs, "history": []}
    return StoredImage(json.dumps(config).encode(), image.blobs[:count])


def test_the_next_layers_are_sent_before_the_load_below_ends_and_each_only_once(image, store, monkeypatch):
    parts, sent, overlapped = [lower(image, -4), lower(image, -3)], [], threading.Event()
    load, first, before = loading.load_archive, loading.id_in(store, parts[0]), store.image_ids()

    def watched(engine, archive, name):
        def chunks():
            for chunk in archive:
                sent.append(chunk)
                if name != first and image.blobs[-4].digest.removeprefix("sha256:").encode() in chunk[:100]:
                    overlapped.set()
                yield chunk

        assert name != first or overlapped.wait(60)
        return load(engine, chunks(), name)

    monkeypatch.setattr(loading, "load_archive", watched)
    with loading.Loader(store) as loader:
        for part in parts:
            loader.start(part)
        image_id = loader.finish(image)
    names = [chunk[:100].rstrip(b"\0") for chunk in sent]
    times = [names.count(f"blobs/{blob.digest.replace(':', '/')}".encode()) for blob in image.blobs]
    assert times[-5:-1] == [1] * 4 and max(times) == 1  # The engine may have the base and the metadata.
    assert set(store.image_ids()) - set(before) == {image_id}
    assert python(store, image_id, "import sglang; print(sglang.__version__)") == "0.5.22"


def test_the_private_engine_shares_the_caches_blobs_for_as_long_as_an_image_needs_them(
    image, engine, monkeypatch
):
    if not engine.private:
        pytest.skip("another engine is in use")
    monkeypatch.setattr(loading, "_LENT_ABOVE_BYTES", 0)
    load, sent, file = loading.load_archive, [], blob_cache.path_of(image.blobs[-2])

    def watched(engine, archive, name):
        sent.extend(archive)
        return load(engine, iter(sent), name)

    monkeypatch.setattr(loading, "load_archive", watched)
    with loading.loaded(engine, image) as image_id:
        assert file.read_bytes() not in sent and (file.stat().st_nlink, file.stat().st_mtime) == (2, 0)
        assert python(engine, image_id, "import sglang; print(sglang.__version__)") == "0.5.22"
    assert file.stat().st_nlink == 1


def test_the_error_of_a_lower_load_ends_the_load_above_and_no_image_stays(image, store, monkeypatch):
    parts, load, before = [lower(image, -4), lower(image, -3)], loading.load_archive, store.image_ids()

    def second_fails(engine, archive, name):
        if name == loading.id_in(store, parts[1]):
            raise EngineError("no room for the third layer")
        return load(engine, archive, name)

    monkeypatch.setattr(loading, "load_archive", second_fails)
    with pytest.raises(EngineError, match="no room for the third layer"), loading.Loader(store) as loader:
        for part in parts:
            loader.start(part)
        loader.finish(image)
    assert set(store.image_ids()) == set(before)


def test_a_build_loads_its_lower_layers_while_it_writes_the_upper_ones(new_stack, engine, monkeypatch):
    load, write, parts, loaded = loading.load, Writer._write, [], threading.Event()

    def noted(*given):
        parts.append(image_id := load(*given))
        loaded.set()
        return image_id

    def last_layer_waits(self, recipe, *given):
        assert recipe.name != "layer-sglang" or loaded.wait(60)
        return write(self, recipe, *given)

    monkeypatch.setattr(assembly, "_SENT_EARLY_ABOVE_BYTES", 0)
    monkeypatch.setattr(Writer, "_write", last_layer_waits)
    monkeypatch.setattr(loading, "load", noted)
    built = new_stack.build(engine, engine.arch, gpu="none")
    assert len(parts) > 1 and not any(map(engine.image, parts[:-1])) and parts[-1] == built.digest
    assert python(engine, built.digest, "import sglang; print(sglang.__version__)") == "0.5.22"
