"""From what the user typed to a Target, and the bases that fit one."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from packaging.version import Version

from builder.errors import BadInput
from builder.spec.document import suggest
from builder.spec.environment import parsed
from builder.spec.fields import Arch
from builder.spec.model import Spec
from builder.spec.target import Base, Target, host_arch, parse_arch

NO_GPU = "none"


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The TARGET options as typed. What is left out takes the stack's default."""

    release: str | None = None
    arch: str | None = None
    cuda: str | None = None
    gpu: str | None = None
    python: str | None = None
    base: str | None = None
    features: tuple[str, ...] = ()
    without_rules: tuple[str, ...] = ()


def select_target(spec: Spec, choice: Choice, base: Base | None = None) -> Target:
    """Returns the target that the options name. `base` describes a base that is not declared."""
    base = base or select_base(spec, choice)
    if base is None:
        raise BadInput(
            f"the base {choice.base} is not declared, so its glibc and Python are unknown",
            ways_out=["declare it under [bases] in constraints/", "run `gpubake image`, which probes it"],
        )
    release = parse_release(choice.release or spec.stack.release)
    declared = spec.releases.get(release)
    arch = _arch(spec, choice)
    preferred = [base.cuda or spec.stack.cuda_on(arch), *(declared.cuda if declared else ())]
    cuda = parse_cuda(spec, choice.cuda, *preferred) if choice.cuda else preferred[0]
    if base.cuda not in (None, cuda):
        raise BadInput(f"{base.reference} brings CUDA {base.cuda}, and the target is CUDA {cuda}")
    if choice.python and parse_python(choice.python) != base.python:
        raise BadInput(f"{base.reference} has Python {base.python}, and the target is Python {choice.python}")
    gpu = _gpu(spec, choice, arch, cuda)
    target = Target(
        stack=spec.stack.name,
        release=release,
        arch=arch,
        cuda=cuda,
        python=base.python,
        glibc=base.glibc,
        base_toolkit=base.cuda is not None,
        gpu=gpu,
        features=spec.with_included(known_names("feature", choice.features, list(spec.features))),
    )
    if spec.bakes(target) and gpu is None:
        fitting = [name for name, each in spec.gpus.items() if each.fits(arch, cuda)]
        raise BadInput(
            "kernels are baked for one GPU, and the target names none",
            ways_out=[f"pass --gpu (GPU= for make) with one of: {', '.join(fitting)}"],
        )
    lifted = known_names("rule", choice.without_rules, [rule.id for rule in spec.rules])
    return _with_variant(spec, target, lifted)


def select_base(spec: Spec, choice: Choice) -> Base | None:
    """Returns the declared base that --base or --python names, or None for an undeclared one."""
    if choice.base:
        tag = choice.base.partition("@")[0].removeprefix("docker.io/").removeprefix("library/")
        for name, base in spec.bases.items():
            if tag in (name, base.reference):
                return base.model_copy(update={"reference": choice.base}) if "@" in choice.base else base
        return None
    default = spec.bases[spec.stack.base]
    python = parse_python(choice.python or default.python)
    plain = [default, *(base for base in spec.bases.values() if base.cuda is None)]
    for base in plain:
        if base.python == python:
            return base
    hint = suggest("", {base.python for base in plain})
    raise BadInput(f"no declared base has Python {python}; {hint}", ways_out=["pass --base"])


def matrix(spec: Spec) -> list[Target]:
    """Returns the targets that the release files list under `matrix`, or else the default target."""
    return [
        select_target(spec, Choice(release=version, arch=arch, cuda=entry.cuda, gpu=entry.gpu or NO_GPU))
        for version, release in spec.releases.items()
        for entry in release.matrix
        for arch in entry.arch
    ] or [select_target(spec, Choice())]


def parse_cuda(spec: Spec, text: str, *preferred: str | None) -> str:
    """Returns 13.0 for 13.0, 13.0.3 or cu130. A bare major is the first `preferred`, or else the newest."""
    spelling = re.sub(r"^cu(da)?[- ]?", "", text.strip().lower())
    if match := re.fullmatch(r"(\d\d)\.?(\d)|(\d+)\.(\d+)(?:\.\d+)?", spelling):
        spelling = ".".join(filter(None, match.groups()))
    if spelling in spec.cuda:
        return spelling
    of_major = [cuda for cuda in spec.cuda if cuda.startswith(f"{spelling}.")]
    if of_major:
        return next((cuda for cuda in preferred if cuda and cuda in of_major), max(of_major, key=Version))
    raise BadInput(f"unknown CUDA version {text!r}; {suggest('', spec.cuda)}")


def with_minor(spec: Spec, cuda: str) -> str:
    """Returns a detected CUDA version as X.Y. Unlike `parse_cuda`, it accepts an undeclared one."""
    if "." in cuda:
        return cuda
    declared = any(each.startswith(f"{cuda}.") for each in spec.cuda)
    return parse_cuda(spec, cuda, spec.stack.cuda) if declared else f"{cuda}.0"


def parse_release(text: str) -> str:
    if (version := parsed(text)) is None:
        raise BadInput(f"the release {text!r} is not a version such as 1.2.3")
    return str(version)


def parse_python(text: str) -> str:
    if match := re.fullmatch(r"(?:python|py|cp)?(3)\.?(\d+)(?:\.\d+)?", text.strip().lower()):
        return ".".join(match.groups())
    raise BadInput(f"{text!r} is not a Python version such as 3.11")


def named_gpu(spec: Spec, choice: Choice) -> str | None:
    """Returns the GPU that --gpu names, or None if it names none."""
    name = re.sub(r"\s", "", (choice.gpu or "").lower())
    if name in ("", NO_GPU):
        return None
    if name not in spec.gpus:
        raise BadInput(f"unknown GPU {name}; {suggest(name, spec.gpus)}")
    return name


def _arch(spec: Spec, choice: Choice) -> Arch:
    gpu = spec.gpus.get(named_gpu(spec, choice) or "")
    if choice.arch:
        return parse_arch(choice.arch)
    return gpu.arch[0] if gpu and host_arch() not in gpu.arch else host_arch()


def _gpu(spec: Spec, choice: Choice, arch: Arch, cuda: str) -> str | None:
    name: str | None = named_gpu(spec, choice) if choice.gpu else spec.defaults(arch)["gpu"]
    if not name:
        return None
    gpu = spec.gpus[name]
    if arch not in gpu.arch:
        raise BadInput(f"{name} comes with {' or '.join(gpu.arch)} hosts, and the target is {arch}")
    if not gpu.runs(cuda):
        raise BadInput(f"{name} needs CUDA {gpu.first_cuda} or later, and the target is CUDA {cuda}")
    return name


def known_names(kind: str, typed: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """Returns the names in lists that commas or spaces separate. Raises BadInput for an unknown one."""
    names = sorted({name for each in typed for name in each.lower().replace(",", " ").split()})
    for name in names:
        if name not in known:
            raise BadInput(f"unknown {kind} {name}; {suggest(name, known)}")
    return tuple(names)


def _with_variant(spec: Spec, target: Target, lifted: tuple[str, ...]) -> Target:
    """Returns the target with a suffix for each thing that makes its lock differ from the plain one."""
    in_scope = spec.rules_for(target)
    gpu_matters = (
        spec.bakes(target)
        or any(rule.when.gpu for rule in in_scope if rule.id not in lifted)
        or any(index.when.gpu and index.when.matches(target) for index in spec.indexes.values())
    )
    included = {name for feature in spec.features_of(target) for name in feature.includes}
    without = tuple(rule.id for rule in in_scope if rule.id in lifted)
    default = spec.bases[spec.stack.base]
    variant = [
        gpu_matters and target.gpu,
        *(name for name in target.features if name not in included),
        target.python != default.python and f"py{target.python.replace('.', '')}",
        target.glibc != default.glibc and f"glibc{target.glibc.replace('.', '')}",
        target.base_toolkit and default.cuda is None and "devel",
        *(f"no-{r.id}" for r in in_scope if r.id in without and (gpu_matters or not r.when.gpu)),
    ]
    return target.model_copy(update={"without_rules": without, "variant": tuple(filter(None, variant))})


def declared_base(spec: Spec, target: Target) -> Base | None:
    """Returns the first declared base that fits the target, trying the default first, or None."""
    bases = (spec.bases[spec.stack.base], *spec.bases.values())
    return next((base for base in bases if base_mismatch(base, target) is None), None)


def base_mismatch(base: Base, target: Target) -> str | None:
    """Returns why the base does not fit the target, or None if it fits."""
    if (base.python, base.glibc) != (target.python, target.glibc):
        has = f"Python {base.python} and glibc {base.glibc}"
        return f"it has {has}, and the lock is for {target.python} and {target.glibc}"
    if base.cuda != (target.cuda if target.base_toolkit else None):
        wanted = f"the CUDA {target.cuda} toolkit" if target.base_toolkit else "no toolkit"
        return f"the lock expects a base with {wanted}"
    return None
