"""The small stack's images, built once, and their broken twins."""

import dataclasses
import functools
import io
import tarfile

import pytest

from builder.checks.live.session import ProbeSession
from builder.checks.live.suite import run_live
from builder.inventory.model import Installed, from_lock
from builder.spec.target import host_arch
from tests.helpers.engine import has_own_engine
from tests.helpers.index import LocalIndex
from tests.helpers.stack import SITE, SmallStack, derive

OFF_LOADER = "RUN rm /usr/lib/libcudart.*\nENV LD_LIBRARY_PATH="


@dataclasses.dataclass(frozen=True)
class Sample:
    engine: object
    stack: SmallStack
    lock: object
    image: str
    made: list
    extra: tuple = ()

    @property
    def arch(self):
        return self.lock.target.arch

    def using(self, image):
        self.made.append(image)
        return dataclasses.replace(self, image=image)

    def changed(self, lines="", files=None, packages=None):
        """With Dockerfile lines, loose files, and packages (a name's files) on top. Paths are under SITE."""
        files = dict(files or {})
        for name, own in (packages or {}).items():
            info = f"{name.replace('-', '_')}-1.0.dist-info"
            record = "".join(f"{path},,\n" for path in own)
            files |= {**own, f"{info}/RECORD": record, f"{info}/METADATA": f"Name: {name}\nVersion: 1.0\n"}
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, content in files.items():
                data = content.encode() if isinstance(content, str) else content
                member = tarfile.TarInfo((path if path.startswith("/") else f"{SITE}/{path}").lstrip("/"))
                member.size, member.mode = len(data), 0o755
                tar.addfile(member, io.BytesIO(data))
        lines = f"ADD files.tar /\n{lines}" if files else lines
        image = derive(self.engine, self.image, lines, {"files.tar": archive.getvalue()})
        return dataclasses.replace(self.using(image), extra=(*self.extra, *(packages or ())))

    def check(self, *only, smoke=None, spec=None, **options):
        """The findings of these checks, or of all. `smoke` replaces keys of [smoke]."""
        spec = spec or self.stack.project.spec
        if smoke:
            spec = dataclasses.replace(spec, smoke=type(spec.smoke)(**{**dict(spec.smoke), **smoke}))
        inventory = from_lock(self.lock)
        extra = {name: Installed(name=name, version="1.0") for name in self.extra}
        inventory = dataclasses.replace(inventory, packages={**inventory.packages, **extra})
        facts = {"target": self.lock.target, "inventory": inventory, "driver_symbols": {}, **options}
        running = {name: facts.pop(name) for name in ("gpus", "model", "known") if name in facts}
        session = ProbeSession(self.engine, self.image, spec, **facts)
        return run_live(session, **({"only": only} if only else {}), **running)


@pytest.fixture(scope="session")
def samples(engine, base, tmp_path_factory):
    """samples(arch, gpu) is a healthy image. The twins made from it are removed at the end."""
    folder, made = tmp_path_factory.mktemp("samples"), []
    with LocalIndex(folder / "index") as index:
        stack = SmallStack(folder / "project", index, base)

        @functools.cache
        def sample(arch, gpu):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("GPUBAKE_INDEX_PYPI", index.url)
                patch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(folder / "index-cache"))
                image = stack.build(engine, arch, gpu=gpu).digest
                return Sample(engine, stack, stack.lock(arch, gpu=gpu), image, made)

        yield sample
    for image in () if has_own_engine() else reversed(made):
        engine.remove_image(image)


@pytest.fixture(scope="session")
def sample(samples):
    return samples(host_arch(), "none")


def only(findings, severity="error"):
    """The one finding of that severity."""
    found = [finding for finding in findings if finding.severity == severity]
    assert len(found) == 1, findings
    return found[0]
