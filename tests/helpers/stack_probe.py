"""Looking inside the images that tests build."""

import gzip
import io
import subprocess
import tarfile

from builder.engine import containers


def python(engine, image, code, **job):
    """What the code prints in a container. It must succeed."""
    arch = engine.image(image)["Architecture"]
    outcome = containers.run(
        engine,
        containers.ContainerConfig(
            image=image, arch=arch, command=["python", "-c", code], seconds=120, **job
        ),
    )
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout.strip()


def layers(engine, image):
    return engine.image(image)["RootFS"]["Layers"]


def blobs(engine, image):
    """Every blob of the image, uncompressed: manifest, configuration with its history, and layers."""
    saved = subprocess.run([*engine.command, "save", image], check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(saved)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            data = archive.extractfile(member).read()
            yield gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
