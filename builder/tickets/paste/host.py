"""Lines of the form "label: value": sglang.check_env, the collect_env scripts, pip show, nvidia-smi."""

import re
from itertools import pairwise

from builder.inventory.builds import tagged_cuda
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.tickets.paste.lines import LABEL
from builder.tickets.paste.model import Draft

_GPU_PARTS = {"cuda", "cudnn", "driver", "nccl", "nvcc", "nvidia-smi"}
MACHINE_PARTS = _GPU_PARTS | {"glibc", "python", "python3", "ubuntu", "version"}
"""Names that stand for a part of the machine wherever they are listed."""
_SYSTEM_PARTS = {"bogomips", "clang", "debian", "docker", "gcc", "kernel", "libc", "linux", "os", "rocm"}
HOST_LABELS = MACHINE_PARTS | _SYSTEM_PARTS
"""Names that do so in a report or a sentence. In pip's own output, the additional ones are packages."""

_FIELD = re.compile(r"(?P<label>[A-Za-z][\w ()/,.-]{0,60}?) {0,40}:{1,2}(?:\s+(?P<value>.*))?")
_REPORTED = re.compile(r"\s*([a-z][\w.-]{0,99}) ?: +(?:v?(\d+\.[\w.+!-]{1,78})(?!\S)|Module Not Found)", re.I)
_SITE_PACKAGES = re.compile(r"/python(3\.\d\d?)/(?:site|dist)-packages", re.I)
_UNIT = re.compile(r" [A-Za-z%]{1,7}(?: \(|$)")  # "L2: 1.5 MiB" is no package.
_VARIABLE = re.compile(r"(?:export )?([A-Z][A-Z0-9]*_[A-Z0-9_]{1,99}|PATH)=([^=].*)")
_IMAGE = re.compile(
    r"(?P<label>image: +)?"
    r"(?P<reference>\w[\w./:-]{0,200}(?:(?P<digest>@sha256:[0-9a-f]{64})|:[\w.-]{1,128}))",
    re.I | re.A,
)


def split_report(line: str) -> list[str]:
    """Splits a report that was flattened to one line before each of its labels."""
    starts = [match.start() for match in LABEL.finditer(line)]
    if len(starts) < 2:
        return [line]
    cut = (line[start:end] for start, end in zip([0, *starts], [*starts, len(line)], strict=True))
    return [piece.partition(" ====")[0].strip() for piece in cut]


def minor(text: str) -> str | None:
    match = re.search(r"(?<![\d.])(\d{1,3})\.(\d{1,3})", text)
    return f"{int(match[1])}.{int(match[2])}" if match else None


def arch_in(text: str) -> Arch | None:
    if re.search(r"aarch64|arm64|\bsbsa\b", text, re.I):
        return "arm64"
    return "amd64" if re.search(r"x86[_-]64|amd64", text, re.I) else None


def gpu_in(text: str, spec: Spec) -> str | None:
    """Returns the declared GPU in `text`: h100 for "NVIDIA H100 80GB", rtx5090 for "GeForce RTX 5090"."""
    words = re.findall(r"[a-z0-9]+", text[:200].lower())
    spellings = [*words, *(a + b for a, b in pairwise(words))]
    return next((word for word in spellings if word in spec.gpus), None)


def read_host_row(draft: Draft, name: str, version: str) -> None:
    """Records a list's row that describes the machine (Python, nvcc, driver, glibc), not a package."""
    name = name.lower()
    if name in ("python", "python3") and version.startswith("3."):
        draft.state(python=minor(version))
    elif name in ("nvcc", "cuda-nvcc"):
        draft.state(toolkit=minor(version))
    elif name in ("driver", "glibc") and minor(version):
        draft.state(**{name: version if name == "driver" else minor(version)})


def read_hints(draft: Draft, line: str) -> None:
    """Records the Python and CPU that paths and wheel names on this line suggest."""
    if "/python3." in line.lower() and (match := _SITE_PACKAGES.search(line)):
        draft.hint("python", match[1], "a site-packages path")
    if match := re.match(r"Using C?Python (3\.\d\d?)", line, re.I):
        draft.state(python=match[1])
    if ".whl" in line.lower():
        if match := re.search(r"-cp3(\d\d?)-cp3\1-", line, re.I):
            draft.hint("python", f"3.{match[1]}", "a wheel's name")
        if match := re.search(r"linux[\w.]{0,99}\.whl", line, re.I):
            draft.hint("arch", arch_in(match[0]), "a wheel's name")


class HostReader:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.shown: str | None = None  # The package that `pip show` is describing.
        self.in_tags = False  # In `docker inspect` output that is no longer valid JSON.

    def read(self, line: str) -> bool:
        draft = self.draft
        line = line.removeprefix("- ").strip()
        tags, self.in_tags = self.in_tags, line.lower().startswith("repotags")
        if match := re.match(r"Cuda compilation tools, release (\d\d\.\d)", line, re.I):
            draft.state(toolkit=match[1])
        elif (match := _IMAGE.fullmatch(line)) and (tags or match["label"] or match["digest"]):
            read_image(draft, match["reference"])
        elif match := _VARIABLE.fullmatch(line):
            read_variable(draft, match[1], match[2])
        elif match := _FIELD.fullmatch(line):
            return self._field(" ".join(match["label"].lower().split()), match["value"] or "", line)
        return match is not None

    def _field(self, label: str, value: str, line: str) -> bool:
        draft = self.draft
        version = re.match(r"v?(\d+\.[\w.+!-]{1,78})", value, re.I)
        if label in ("python", "python version"):
            read_host_row(draft, "python", version[1] if version else "")
        elif label in ("os", "python platform", "architecture", "cpu architecture", "platform", "arch"):
            draft.state(arch=arch_in(value), glibc=minor(value.lower().partition("glibc")[2]))
            if label == "os" and re.search(r"\d", value):
                draft.state(base=re.sub(r" \(\w*64\)$", "", value[:100]))
        elif label == "libc version":
            draft.state(glibc=minor(value))
        elif label == "cuda used to build pytorch":
            draft.state(cuda=minor(value))
        elif label in ("nvcc", "cuda runtime version"):  # collect_env takes this one from nvcc.
            draft.state(toolkit=minor(value))
        elif re.fullmatch(r"(?:cuda |nvidia )?driver(?: version)?", label):
            read_host_row(draft, "driver", version[1] if version else "")
        elif re.fullmatch(r"gpus?(?: [\d,]+| models and configuration)?", label):
            draft.state(gpu=gpu_in(value, draft.spec))
        elif label == "name" and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", value, re.A):
            self.shown = value
        elif label == "version" and self.shown and version:
            draft.add(self.shown, version[1], "pip show")
            self.shown = None
        elif (row := _REPORTED.match(line)) and label not in HOST_LABELS and not _UNIT.match(line, row.end()):
            self._packages(line)
        elif version and (named := re.fullmatch(r"(\w+) version", label, re.A)):
            if named[1] not in (*HOST_LABELS, "cmake"):
                draft.report(named[1], version[1])
        else:
            return bool(LABEL.match(line)) or label in HOST_LABELS
        return True

    def _packages(self, line: str) -> None:
        position = 0
        while match := _REPORTED.match(line, position):
            position = match.end()
            if match[2]:
                self.draft.report(match[1], match[2])
            else:
                self.draft.remove(match[1])


def read_variable(draft: Draft, name: str, value: str) -> None:
    draft.env[name] = value
    if name.upper() == "CUDA_VERSION":
        draft.hint("cuda", minor(value), "CUDA_VERSION")
        draft.hint("toolkit", minor(value), "CUDA_VERSION")


def read_image(draft: Draft, reference: str) -> None:
    if reference.lower().startswith("sha256:"):
        return  # An ID names the image on their machine alone.
    draft.images.append(reference.lower() if "@" in reference else reference)
    draft.hint("cuda", tagged_cuda("+" + reference.rpartition(":")[2]), "the image's tag")
