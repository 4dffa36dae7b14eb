"""The Dockerfile that one would write by hand: the same system image and packages, in one install."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.workspace import SYSTEM_NAME, Workspace
from builder.build.secrets import index_secrets
from builder.dockerfile.context import requirements
from builder.engine.buildx import BuildRequest, run_build
from builder.index.indexes import Indexes
from builder.spec.lock import Lock

NAME = "hand-written Dockerfile"
DEFAULT_EXPORT = {"type": "image"}
ZSTD_EXPORT = {"type": "image", "compression": "zstd"}

# The secrets only stand in for the network settings that such a Dockerfile would have written out.
_DOCKERFILE = """\
FROM system AS uv
COPY uv.txt .
RUN --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \\
    . /run/secrets/mirrors && python3 -m venv /opt/uv && /opt/uv/bin/pip install -r uv.txt

FROM system
RUN --mount=from=uv,source=/opt/uv/bin/uv,target=/usr/local/bin/uv \\
    --mount=source=requirements.txt,target=requirements.txt \\
    --mount=type=cache,target=/root/.cache/uv \\
    --mount=type=secret,id=mirrors --mount=type=secret,id=certificate \\
    . /run/secrets/mirrors && uv venv --no-managed-python {venv} && \\
    uv pip install --python {venv} --compile-bytecode --link-mode=copy --no-deps -r requirements.txt
ENV PATH={venv}/bin:$PATH
"""


def build_peer(space: Workspace, lock: Lock, export: Mapping[str, str] = DEFAULT_EXPORT) -> str:
    """Returns the image's ID once it is unpacked and can run."""
    with tempfile.TemporaryDirectory() as folder:
        return build(
            space, lock, _DOCKERFILE.format(venv=space.project.spec.image.venv), Path(folder), export
        )


def build(space: Workspace, lock: Lock, dockerfile: str, context: Path, export: Mapping[str, str]) -> str:
    """Builds any peer, with uv.txt and the lock's wheels as requirements.txt added to `context`."""
    files = {
        "Dockerfile": dockerfile,
        "uv.txt": requirements(lock.installers),
        "requirements.txt": requirements(package for package in lock.packages if not package.tree),
    }
    for name, text in files.items():
        (context / name).write_text(text)
    request = BuildRequest(
        context=context,
        platform=lock.target.platform,
        output=export,
        stages={"system": f"docker-image://{SYSTEM_NAME}"},
        secrets=index_secrets(Indexes(space.project.spec, lock.target), lock),
        network="host",
    )
    return run_build(space.engine, request, doing=f"build the {NAME}")
