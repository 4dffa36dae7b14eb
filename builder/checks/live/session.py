"""Carries the probe and its tasks into a container, and reads what the probe saw."""

import base64
import contextlib
import io
import json
import logging
import re
import signal
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from docker.errors import DockerException
from docker.models.containers import Container
from urllib3.exceptions import HTTPError

from builder import progress
from builder.checks.live import probe
from builder.checks.live.probe.runner import MARK
from builder.engine import containers
from builder.engine.engine import Engine
from builder.errors import BadInput, EngineError
from builder.findings import Finding, Severity
from builder.inventory.model import Installed, Inventory
from builder.layers.finish import LIBCUDA, driver_stub
from builder.spec.embedded import LABEL_CACHE_MOUNT, LABEL_VENV
from builder.spec.fields import MACHINES
from builder.spec.model import Spec
from builder.spec.smoke import simulation_env
from builder.spec.target import Target

log = logging.getLogger(__name__)

HOME = "/.gpubake"
"""The folder in the container that the probe and its files are unpacked into."""
UNKNOWN_UID = "54321:54321"
OWN_HOME = "/home/stranger"
NEEDS_GPU = "check it with --gpus on a GPU host"

_EMULATION_SLOWDOWN = 4
# Libraries look these functions up by name before they decide that there is no GPU.
_LOOKED_UP = ("cuInit", "cuDriverGetVersion", "cuDeviceGetCount", "cuGetProcAddress", "cuGetProcAddress_v2")
_ARGUMENT_BYTES = 100_000  # The kernel's limit on one argument is 128 KiB.

# Everything travels on the command line and lands in memory. So it works on a remote engine and on a
# read-only root, and the driver's stub is never in any image.
_UNPACK = f"""\
import base64, io, os, sys, zipfile
zipfile.ZipFile(io.BytesIO(base64.b64decode("".join(sys.argv[1:])))).extractall("{HOME}")
os.execv(sys.executable, [sys.executable, "{HOME}/start.py"])
"""
_START = "from gpubake_probe.runner import main\n\nmain()\n"
_FIND_PYTHON = f"""\
cd {HOME}
for python in "$0" python3 python; do
    if command -v "$python" >/dev/null; then exec "$python" -c "$@"; fi
done
echo "it has no python3" >&2
exit 127
"""


class ProbeUnavailable(Exception):
    """The image cannot run the probe at all."""


@dataclass(frozen=True)
class Task:
    call: str
    """MODULE.FUNCTION in the probe."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    steps: int = 1
    """How many imports or compilations it has time for."""
    group: str | None = None
    """Programs of one group may share a process."""


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    task: str
    status: int | None
    """None if it ran out of time."""
    seconds: float
    output: str
    seen: Mapping[str, Any]
    owners: Mapping[str, str]

    @property
    def ending(self) -> str | None:
        """How the process failed, as a phrase. None if it succeeded."""
        if self.status is None:
            return "did not finish in time"
        if self.status > 0:
            return f"ended its process with status {self.status}: {last_line(self.output)}"
        return f"crashed ({signal.strsignal(-self.status)})" if self.status else None

    @property
    def ran(self) -> bool:
        """Whether the task's program ran to a good end."""
        return "run" in self.seen and not self.seen["run"]["status"]

    def packages(self, files: Iterable[str | None]) -> tuple[str, ...]:
        return tuple(sorted({self.owners[file] for file in files if file and file in self.owners}))


Tasks = Mapping[str, Task]
Results = Mapping[str, TaskResult]


@dataclass(frozen=True)
class ProbeSession:
    """An image in an engine, with the constraints and the target that its live checks need."""

    engine: Engine
    reference: str
    spec: Spec
    target: Target
    inventory: Inventory
    driver_symbols: Mapping[str, Iterable[str]]
    deep: bool = True
    """Whether to do more than import the stack. That is slow under emulation."""
    slow: bool = True
    """Whether to compile the slow kernels and import whole packages too."""

    @cached_property
    def _image(self) -> dict[str, Any]:
        if (image := self.engine.image(self.reference)) is None:
            raise BadInput(f"the engine at {self.engine.host} has no image {self.reference}")
        return image

    @property
    def labels(self) -> Mapping[str, str]:
        return self._image["Config"].get("Labels") or self.inventory.labels  # The engine may not show them.

    @property
    def venv(self) -> str | None:
        """The venv's path in the image's label. Only images that gpubake rendered have one."""
        return self.labels.get(LABEL_VENV)

    @property
    def broken_promise(self) -> Severity:
        """Only an image of gpubake's promises one cache mount, a loader path, and to work for any UID."""
        return "error" if self.venv else "warning"

    @property
    def installed(self) -> Mapping[str, Installed]:
        return self.inventory.packages

    @property
    def emulated(self) -> bool:
        return self.target.arch != self.engine.arch

    @property
    def cache_variables(self) -> dict[str, str]:
        """Each cache's variables, with their folders under the mount."""
        return {k: v for cache in self.spec.image.caches.values() for k, v in cache.variables.items()}

    @property
    def mount(self) -> str:
        return self.labels.get(LABEL_CACHE_MOUNT, self.spec.image.cache_mount)

    @property
    def gpu(self) -> str:
        """The target's GPU or, with none named, the oldest that is sold with this CPU."""
        gpus = self.spec.gpus
        sold = (name for name, gpu in gpus.items() if self.target.arch in gpu.arch)
        return self.target.gpu or min(sold, key=lambda name: gpus[name].sm, default="GPU")

    @property
    def sm(self) -> int:
        return self.spec.gpus[self.gpu].sm if self.gpu in self.spec.gpus else 90

    @property
    def seconds(self) -> int:
        return self.spec.smoke.seconds * (_EMULATION_SLOWDOWN if self.emulated else 1)

    def warn_if_untried(self, finding: Finding) -> Finding:
        """Returns an error as a warning, if the target is not known to run without a GPU."""
        if finding.severity != "error" or self.spec.smoke.tried.matches(self.target):
            return finding
        why = f"{self.target} is not known to do this with no GPU"
        return replace(finding, severity="warning", why="; ".join(filter(None, [why, finding.why])))

    @cached_property
    def _driver_stubs(self) -> dict[str, bytes]:
        """A stub of libcuda, and of each other library of the driver that the image takes symbols from."""
        wanted = {**self.driver_symbols, LIBCUDA: {*self.driver_symbols.get(LIBCUDA, ()), *_LOOKED_UP}}
        stub = partial(driver_stub, MACHINES[self.target.arch], loadable=True)
        return {f"driver/{soname}": stub(names, soname=soname) for soname, names in wanted.items() if names}

    @cached_property
    def modules(self) -> dict[str, str]:
        """The modules that must import, each with its package."""
        return {
            module: installed[0]
            for part in self.spec.components.values()
            if (installed := [name for name in part.packages if name in self.installed])
            for module in part.imports
        }

    @cached_property
    def together(self) -> dict[str, str]:
        """The modules for one process, with their packages: the stack from the top, then deep imports."""
        deep = self.with_packages(self.spec.smoke.deep_imports if self.deep else {})
        return dict(reversed(self.modules.items())) | deep

    def with_packages(self, listed: Mapping[str, Iterable[str]]) -> dict[str, str]:
        """Returns the modules that are listed for installed packages, each with its package."""
        return {module: name for name in listed if name in self.installed for module in listed[name]}

    def volume(self, steps: int) -> contextlib.AbstractContextManager[str]:
        """Yields an empty volume, for containers that take up to `steps` times one import's time limit."""
        return containers.volume(self.engine, self.seconds * steps)

    def run(self, tasks: Tasks, **options: Any) -> Results:
        """Returns each task's result. The options are those of `started`."""
        with self.started(tasks, **options) as results:
            return results()

    @contextlib.contextmanager
    def started(
        self,
        tasks: Tasks,
        *,
        volume: str | None = None,
        user: str | None = None,
        gpus: str | None = None,
        home: str | None = None,
        env: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        binds: Mapping[str, Path] | None = None,
    ) -> Iterator[Callable[[], Results]]:
        """Runs the tasks in one new container, a few at a time. Yields a function that waits for the results.

        A `user` gets a read-only root. `home` becomes an empty, writable $HOME. `files` are written under
        HOME. `binds` shows files of this machine.
        """
        env = {**(env or {}), **({"HOME": home} if home else {})}
        config = containers.ContainerConfig(
            image=self._image["Id"],
            arch=self.target.arch,
            command=self._command(tasks, {**(files or {}), **({} if gpus else self._driver_stubs)}),
            seconds=self.seconds * (1 + sum(task.steps for task in tasks.values())),
            env={**self.spec.smoke.env, **simulation_env(self.gpu, self.sm), **env},
            user=user,
            binds=binds or {},
            read_only=user is not None,
            scratch=(HOME, *(["/tmp"] if user else []), *([home] if home else [])),
            volumes={self.mount: volume} if volume else {},
            gpus=gpus,
        )
        try:
            with (
                progress.bar("Live checks", len(tasks)) as bar,
                containers.started(self.engine, config) as (container, wait),
            ):
                if bar.shown:
                    threading.Thread(target=_follow, args=(container, list(tasks), bar), daemon=True).start()
                yield lambda: self._results(tasks, wait())
        except EngineError as error:
            if any("executable file not found" in detail for detail in error.details):
                raise ProbeUnavailable("it has no shell") from None
            raise

    def _results(self, tasks: Tasks, outcome: containers.CompletedContainer) -> Results:
        lines = (line.partition(MARK)[2] for line in outcome.stdout.split("\n") if MARK in line)
        results = {result.task: result for result in (TaskResult(**json.loads(line)) for line in lines)}
        said = "".join([outcome.stderr, *(f"{r.output}{r.seen}" for r in results.values())])
        if "No space left on device" in said:  # That is no fault of the image's.
            raise self.engine.failure("check the image", "no space left on device")
        if results.keys() != tasks.keys():
            ending = "it did not finish in time" if outcome.status is None else f"status {outcome.status}"
            raise ProbeUnavailable(last_line(outcome.stderr) or ending)
        log.debug("%s", ", ".join(f"{name} took {each.seconds:.0f} s" for name, each in results.items()))
        return results

    def _command(self, tasks: Tasks, more: Mapping[str, str | bytes]) -> list[str]:
        """Returns the command that unpacks the probe under HOME, and runs the tasks in the image's Python."""
        request = {
            name: {"call": task.call, "arguments": task.arguments, "seconds": self.seconds * task.steps}
            for name, task in tasks.items()
        }
        files: dict[str, str | bytes] = {"start.py": _START, "request.json": json.dumps(request)}
        files |= {f"gpubake_probe/{p.name}": p.read_bytes() for p in Path(probe.__file__).parent.glob("*.py")}
        for kind in ("kernels", "baked", "launches"):
            programs = self.spec.smoke.program_files(getattr(self.spec.smoke, kind))
            files |= {f"{kind}/{name}": code for name, code in programs.items()}
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in {**files, **more}.items():
                archive.writestr(name, data)
        text = base64.b64encode(packed.getvalue()).decode()
        pieces = [text[start : start + _ARGUMENT_BYTES] for start in range(0, len(text), _ARGUMENT_BYTES)]
        return ["sh", "-c", _FIND_PYTHON, self._python, _UNPACK, *pieces]

    @cached_property
    def _python(self) -> str:
        """The interpreter beside the stack's packages, which need not be the first on PATH."""
        names = [*self.modules.values(), *self.installed]
        for location in filter(None, (self.installed[name].location for name in names)):
            if found := re.match(r"(.*)/lib(?:64)?/(python3\.\d+)/", f"/{location.lstrip('/')}"):
                return f"{found[1]}/bin/{found[2]}"
        return "python3"


def _follow(container: Container, tasks: list[str], bar: progress.Bar) -> None:
    """Counts tasks on the bar as the probe reports them, and names the first that is still to come."""
    output = ""
    with contextlib.suppress(DockerException, HTTPError, OSError, KeyError):  # The container or bar is gone.
        bar.update(detail=tasks[0])
        for chunk in container.logs(stream=True, follow=True, stderr=False):
            output += chunk.decode(errors="replace")
            pending = [name for name in tasks if MARK + json.dumps({"task": name})[:-1] not in output]
            bar.update(done=len(tasks) - len(pending), detail=next(iter(pending), ""))


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:300]
