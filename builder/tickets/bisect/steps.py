"""The image of one step: GOOD, with the files of some packages as they are in BAD.

No index is asked and nothing is installed, so private wheels, source builds and patches move like any other.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby

from builder.engine.containers import unstarted
from builder.engine.engine import Engine
from builder.engine.uploads import load_archive
from builder.images import transfer
from builder.images.packing import LAYER
from builder.images.stored import StoredImage
from builder.images.stream import CHUNK, ForwardStream, reading
from builder.registry.manifest import Descriptor
from builder.tickets.bisect.ends import End
from builder.tickets.bisect.groups import Group
from builder.tickets.bisect.layers import LayerWriter
from builder.tickets.bisect.search import Applied

_OVERLAY_LAYERS = 120
_MAX_NEW_LAYERS = 24
_DISK_PER_BYTE = 2


class StepImages(ExitStack):
    """Each run of neighbouring groups is one layer. Leaving the `with` block removes the steps' images."""

    def __init__(self, engine: Engine, good: End, bad: End, groups: Sequence[Group]) -> None:
        super().__init__()
        engine.require_disk(_DISK_PER_BYTE * sum(c.size for each in groups for c in each.changes))
        self._engine, self._ends, self._groups = engine, (good, bad), groups
        # GOOD's layers are only named: to containerd by their blobs, and to the classic store by any name.
        assert good.subject.image
        stored = good.subject.image.layers or [(each, 0) for each in good.config["rootfs"]["diff_ids"]]
        blobs = tuple(Descriptor(media_type=LAYER, digest=digest, size=size) for digest, size in stored)
        self._good = StoredImage(json.dumps(good.config).encode(), blobs)
        self._unpacked = {blobs[:end] for end in range(len(blobs) + 1)}
        self._containers: dict[str, str] = {}
        self._writer = LayerWriter(
            good.subject, bad.subject, partial(self._tar, good), partial(self._tar, bad)
        )

    def build(self, applied: Applied) -> str:
        """Returns the ID of the image with these groups applied."""
        engine, image = self._engine, self._good
        room = max(1, min(_MAX_NEW_LAYERS, _OVERLAY_LAYERS - len(image.blobs)))
        per_layer = math.ceil(len(self._groups) / room)
        with engine.errors("build a step"), ExitStack() as opened:
            for end in self._ends:  # This also has the engine unpack GOOD.
                self._containers[end.image] = opened.enter_context(unstarted(engine, end.image, end.arch))
            runs = (run for _, run in groupby(sorted(applied), lambda number: number // per_layer))
            changes = ([each for number in run for each in self._groups[number].changes] for run in runs)
            for layer in self._writer.layers(
                {k: v for c in each for k, v in c.files.items()} for each in changes
            ):
                image = image.with_layer(layer, "gpubake bisect")
        chains = {image.blobs[: end + 1] for end in range(len(image.blobs))}
        present = {chain[-1].digest for chain in chains & self._unpacked}
        engine.remember(image_id := transfer.id_in(engine, image))
        self.callback(engine.remove_image, image_id)
        load_archive(engine, transfer.archive(image, without=present), "a step")
        transfer.unpack(engine, image_id, image.arch)
        self._unpacked |= chains
        return image_id

    @contextmanager
    def _tar(self, end: End, path: str) -> Iterator[ForwardStream]:
        """The SDK's `get_archive` cannot hang up early, and of GOOD only a first header is wanted."""
        api = self._engine.client.api
        url = f"{api.base_url}/containers/{self._containers[end.image]}/archive"
        with (
            api.get(
                url, params={"path": path}, headers={"Accept-Encoding": "identity"}, stream=True
            ) as response,
            reading(end.name),
        ):
            response.raise_for_status()
            yield ForwardStream(response.iter_content(CHUNK), end.name)
