"""A ticket with all that is known about it, and the cause that an explanation of it gives."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

from packaging.utils import canonicalize_name

from builder.checks.rules.context import RuleContext
from builder.checks.rules.requirements import edges
from builder.findings import Finding
from builder.inventory.builds import framework_name, major_of, matches_any, with_version
from builder.inventory.model import Installed
from builder.spec.environment import parsed
from builder.spec.fields import covers, name_of
from builder.spec.model import Spec
from builder.tickets.clues import Clues
from builder.tickets.paste.model import Paste
from builder.tickets.symptoms.releases import Releases
from builder.tickets.wheel_finder import WheelFinder

ASK_FOR_LIST = "python -m pip list"
ASK_TO_COLLECT = "python collect.py"

_LONGEST_LINE, _LONGEST_TRACEBACK, _LONGEST_STORY = 2000, 80, 30
# As Python, pytest, IPython and rich print a frame.
_FRAME = re.compile(
    r"(?<![^\s\"])(?P<path>[^\s\"]{1,300}\.py)(?:\"?, line |:)\d+"
    r"(?:[,:]? in (?P<function>[\w<>.]+)|:? ?$|: \w+Error)",
    re.I,
)
_ROOT = re.compile(r".*[-_]packages/(?=[A-Za-z])|\.\.\./(?=\w+/)|(?=[a-z]\w+/)")
_IMPORT = re.compile(r"(?:>>> |.*-c [\"'])?(?:from (?=\S+ import )|import )(?P<root>[a-z]\w*)", re.I)
# Functions that load something on another package's behalf.
_LOADER = re.compile(r"_?(?:load|import|get)_(?:library|module)\w*|__getattr(?:ibute)?__")


class Basis(IntEnum):
    """What a cause rests on, the strongest first."""

    PROVED = 0
    """The files, the metadata or the rules of the very versions in the ticket."""
    READ = 1
    """The files of published versions, which may not be the ticket's."""
    WORDED = 2
    """The error's words."""


@dataclass(frozen=True)
class Cause:
    finding: Finding
    """An error if the environment is surely at fault, even if this explanation of it is only likely."""
    lines: tuple[int, ...]
    """The ticket's lines that support it. The first is the error."""
    basis: Basis = Basis.WORDED
    candidates: tuple[str, ...] = ()
    ask: str = ""
    symptom: str | None = None

    @property
    def sure(self) -> Literal["certain", "likely"]:
        return "certain" if (self.basis, self.finding.severity) == (Basis.PROVED, "error") else "likely"

    def refined(
        self,
        *,
        lines: tuple[int, ...] = (),
        basis: Basis = Basis.WORDED,
        candidates: tuple[str, ...] = (),
        ask: str = "",
        **changes: Any,
    ) -> "Cause":
        """Returns it with more supporting lines, only these open questions, and a changed finding."""
        if basis is Basis.PROVED:
            changes["severity"], ask = "error", ""
        changes["packages"] = tuple(filter(None, changes.get("packages", self.finding.packages)))
        finding = replace(self.finding, **changes)
        return Cause(finding, self.lines + lines, basis, candidates, ask, self.symptom)


@dataclass(frozen=True)
class Frame:
    """A traceback's frame. With the defaults, it stands for a caller that the ticket does not show."""

    line: int = 0
    package: str = ""
    path: str = ""
    """From the folder that its package is imported from."""
    function: str = ""
    source: str = ""


class Ticket:
    def __init__(self, paste: Paste, clues: Clues, context: RuleContext, finder: WheelFinder) -> None:
        """`context` has the packages that are listed, mentioned or proved."""
        self.paste, self.clues, self.context, self.finder = paste, clues, context, finder
        self.spec, self.inventory = context.spec, context.inventory
        self.releases = Releases(finder, context)
        self.framework = framework_name(self.spec) or "torch"
        self.servers = {self.spec.stack.name, *self.spec.support.images.values()} - {self.framework}
        self.wanted_cuda = context.cuda or clues.get("wanted_cuda")
        """The CUDA that a fix must keep to."""
        self.python = f"Python {self.inventory.python}" if self.inventory.python else "this Python"
        gpu = self.spec.gpus.get(self.inventory.gpu or "")
        self.sm = gpu.sm if gpu else int(clues.get("sm") or clues.get("named_sm") or 0)
        libraries = self.spec.support.libraries
        self.non_libraries = [name for name in self.inventory.packages if not matches_any(name, libraries)]
        self._stack_modules = _stack_modules(self.spec)
        self.modules = finder.shipped_modules | self._stack_modules
        self._texts = {line.number: line.text for line in paste.lines}

    def text(self, number: int) -> str:
        return self._texts.get(number, "")[:_LONGEST_LINE]

    def package(self, name: str) -> Installed:
        """Returns the package as it is shown, or else with no version."""
        return self.inventory.packages.get(name) or Installed(name=name, version="")

    def named(self, name: str | None, otherwise: str = "a package") -> str:
        return with_version(self.package(name)) if name else otherwise

    def lines_of(self, *facts: str | None) -> tuple[int, ...]:
        """Returns the numbers of the lines that show these packages or facts."""
        return tuple(self.clues.shown_at[fact] for fact in facts if fact and fact in self.clues.shown_at)

    def requirement(self, user: str | None, name: str) -> str:
        """Returns what one package of the ticket requires of another, or else any version."""
        found = (e for e in edges(self.context) if (e.dependent.name, e.name) == (user, name))
        return name + next((str(edge.accepted[-1].specifier) for edge in found), "")

    def meets(self, requirement: str) -> bool | None:
        """Returns whether the version that is shown meets a requirement, or None if none is shown."""
        package = self.package(name_of(requirement))
        return covers(requirement, package.name, package.version) if parsed(package.version) else None

    @cached_property
    def values(self) -> Mapping[str, str]:
        """The known values of a symptom's texts."""
        inventory, cuda = self.inventory, self.wanted_cuda
        known = {key: getattr(inventory, key) for key in ("toolkit", "python", "glibc", "driver", "gpu")}
        known |= {"cuda": self.context.cuda, "major": cuda and major_of(cuda), "sm": self.sm}
        known |= {"framework": self.named(self.framework), "image": self.clues.get("image")}
        known |= {"index": cuda and "." in cuda and "cu" + cuda.replace(".", "")}
        return {key: str(value) for key, value in known.items() if value}

    def known_provider(self, module: str) -> str | None:
        """Returns the package that is known to hold a module, the installed one if several can."""
        root = module.partition(".")[0]
        names = self.modules.get(root) or self.modules.get(root.lower()) or []
        same = canonicalize_name(root)
        shown = [name for name in (*names, same) if name in self.inventory.packages]
        return next(iter([*shown, *([same] if same in names else []), *names]), None)

    def provider(self, module: str) -> str:
        return self.known_provider(module) or canonicalize_name(module.partition(".")[0])

    def is_of_stack(self, name: str) -> bool:
        """Returns whether the package is a component, or one that commonly stands beside them."""
        return bool(self.spec.component_of(name)) or name in self.spec.support.mentioned

    def _import_path(self, path: str) -> str | None:
        """Returns a path from its top-level module on, if it is in site-packages or a known checkout."""
        path = path.replace("\\", "/")
        folders = path.split("/")[:-1]
        root = next((each for each in folders if each in self._stack_modules), None)
        if root and "packages/" not in path:
            return f"{root}/" + f"/{path}".rpartition(f"/{root}/")[2]
        return path[match.end() :] if (match := _ROOT.match(path)) else None

    def owner_of(self, path: str) -> str | None:
        inner = self._import_path(path)
        return self.provider(inner.partition("/")[0]) if inner else None

    def frames(self, number: int) -> Iterator[Frame]:
        """Yields the frames of the traceback that ends at this line, innermost first."""
        source = ""
        for line in range(number, max(0, number - _LONGEST_TRACEBACK), -1):
            text = self.text(line)
            if match := _FRAME.search(text):
                path, function = match["path"], match["function"] or ""
                inner = self._import_path(path) or path
                yield Frame(line, self.owner_of(path) or "", inner, function, source)
                source = ""
            elif line < number and text.lower().startswith("traceback"):
                return
            elif line < number and text.strip("^~ "):
                source = text

    def traced(self, number: int) -> Iterator[str]:
        """Yields the packages of a traceback, innermost first, each after any that it was importing."""
        for frame in self.frames(number):
            if match := _IMPORT.match(frame.source):
                yield self.provider(match["root"])
            if frame.package and not _LOADER.fullmatch(frame.function):
                yield frame.package
        # A prompt's own import has no source line in the traceback.
        typed = (_IMPORT.match(self.text(line)) for line in range(number - 1, number - _LONGEST_STORY, -1))
        yield from (self.provider(each["root"]) for each in typed if each and each[0][:1] not in "fi")

    def named_in(self, text: str) -> list[str]:
        """Returns the packages of the stack that a text names, however it spells them."""
        spelt = {root: "[-_]?".join(map(re.escape, root.split("_"))) for root in self._stack_modules}
        roots = (root for root in spelt if re.search(rf"(?<![a-z]){spelt[root]}(?![a-z])", text, re.I))
        return list(dict.fromkeys(map(self.provider, roots)))

    def spoken_of(self, number: int) -> list[str]:
        """Returns the packages that the prose up to this line names, the framework and the servers last."""
        listed = set(self.paste.shown_at.values())
        story = (self.text(n) for n in range(number - _LONGEST_STORY, number + 1) if n not in listed)
        named = self.named_in("\n".join(text for text in story if not _FRAME.search(text)))
        return sorted(named, key=lambda name: (name == self.framework, name in self.servers))

    def culprit(self, number: int) -> str | None:
        """Returns the package that the traceback ends in, or else the only one that is spoken of or shown."""
        spoken = [name for name in self.spoken_of(number) if name not in (self.framework, *self.servers)]
        shown = [name for name in self.inventory.packages if name != self.framework]
        return next(self.traced(number), None) or next((e[0] for e in (spoken, shown) if len(e) == 1), None)


def _stack_modules(spec: Spec) -> dict[str, list[str]]:
    """Returns the top-level modules that the constraints name, each with the packages that may hold it."""
    found = {name.replace("-", "_"): [name] for name in spec.support.mentioned}
    found |= {root: [name] for root, name in (spec.support.recipe.modules | spec.support.modules).items()}
    for part in spec.components.values():
        found |= {module.partition(".")[0]: list(part.packages) for module in part.imports}
    return found
