"""From a missing module, name, attribute or argument to the release of the package that changed it."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from builder.checks.rules.requirements import install_advice
from builder.findings import Finding
from builder.inventory.builds import pinned
from builder.surface.names import Definition, Function, Names
from builder.tickets.symptoms.releases import Change, Question, Wheel
from builder.tickets.symptoms.ticket import Basis, Cause, Frame, Ticket
from builder.tickets.symptoms.wording import Sighting
from builder.tickets.wheel_finder import in_parallel

_NAMESPACES = ("cuda", "google", "nvidia", "opentelemetry")
_COMPILED = re.compile(r"\.(?:_\w*C\w*|\w*_(?:ops|cuda|C|ext|cpp))$|_(?:cuda|cpp)$")
_STRING = re.compile(r"[\"']([^\"']+)[\"']")
_BUILT_IN = re.compile(r"[a-z_]+|NoneType")
_MOST_SUSPECTS, _MOST_ERRORS = 40, 20
MemberTest = Callable[[Names, str, str], bool | None]


def explain_module(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    module = sighting.values.get("module", "")
    root, known, name = module.partition(".")[0], ticket.known_provider(module), ticket.provider(module)
    caller = next((each for each in ticket.frames(sighting.line) if each.package), Frame())
    is_inner = module != root and root not in _NAMESPACES
    if not known and root in sys.stdlib_module_names:
        message = f"this Python lacks the standard module {module}"
        why = "it is of another version than the code expects, or was built without that module's library"
        return cause.refined(message=message, packages=(), why=why, fix="use a complete Python 3.11 or 3.12")
    if _COMPILED.search(module):
        return cause.refined(
            message=f"{ticket.named(name)} is there without its compiled module {module}",
            packages=(name,),
            fix=f"run from another folder than a checkout of {name}; failing that, reinstall its wheel",
            candidates=("a source folder hides the installed package", "its build failed, or was for no GPU"),
            ask=f'python -c "import importlib.util as u; print(u.find_spec({root!r}).origin)"',
        )
    question = Question(("module", module), lambda wheel: module in wheel.names.modules)
    lack = Lack(cause, ticket, f"the module {module}", caller)
    if is_inner:
        return lack.in_package(name, question)
    # A package that has dropped a top-level module is as likely as one that is not installed.
    dropped = known and ticket.releases.read(name, question) is False
    if dropped and (change := ticket.releases.change(name, question)):
        return lack.changed(change)
    if name in ticket.paste.inventory.packages:
        return cause.refined(
            severity="warning",
            message=f"{ticket.named(name)} is listed, and the Python that runs does not have it",
            packages=(name,),
            fix="install with `python -m pip` of that Python; for a build, pass --no-build-isolation",
            candidates=("the list is of another environment", "an isolated build does not see it"),
            ask='python -c "import sys; print(sys.executable)"',
        )
    place = f"the image {image}" if (image := ticket.clues.get("image")) else "the environment"
    return cause.refined(
        severity="error" if known else "warning",
        message=f"{place} lacks the package {name}" if known else f"{place} lacks the module {module}",
        packages=(name,),
        why=f"{caller.package} imports it" if caller.package not in ("", name) else "",
        # A name that only the ticket gives could be anybody's on an index.
        fix=install_advice(name, ticket.context) if known else f"install the package that provides {root}",
        lines=ticket.lines_of("image"),
    )


def explain_package(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    """Returns the cause only if it blames a known package, since a setting has bounds in the same words."""
    name = next(iter(cause.finding.packages), "")
    return cause if ticket.is_of_stack(name) or ticket.known_provider(name.replace("-", "_")) else None


def explain_name(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    word, kind = sighting.values.get("name", ""), sighting.values.get("type", "")
    frames = (each for each in ticket.frames(sighting.line) if not each.function.startswith("__getattr"))
    caller = next(frames, Frame())
    if kind and "." not in kind:  # Only a compiled class has its module in its name.
        if _BUILT_IN.fullmatch(kind):
            return None
        lack = Lack(cause, ticket, f"{kind}.{word}", caller)
        return lack.of_member(kind, lambda names, module, owner: names.has(module, f"{owner}.{word}"))
    module = sighting.values.get("module") or kind.rpartition(".")[0]
    name, what = ticket.provider(module), f"{kind or module}.{word}"
    if module.partition(".")[0] in sys.stdlib_module_names and not ticket.known_provider(module):
        message = f"{caller.package or 'the code'} uses {what}, which {ticket.python} does not have"
        return cause.refined(message=message, packages=(), fix="use a Python version that it supports")
    is_submodule = ticket.releases.read(name, lambda wheel: f"{module}.{word}" in wheel.names.modules)
    if caller.package == name or (is_submodule and "import name" not in ticket.text(sighting.line)):
        return None  # That is the package's own bug, or a submodule that the caller did not import.
    question = Question(("name", module, word), lambda wheel: _offers(wheel, module, word))
    return Lack(cause, ticket, what, caller).in_package(name, question)


def _offers(wheel: Wheel, module: str, word: str) -> bool | None:
    """Returns whether a module has a name. A lazy or compiled one is taken to have those that it spells."""
    if (found := wheel.names.has(module, word)) is not None or module not in wheel.names.modules:
        return bool(found)
    folder = re.escape(module.replace(".", "/"))
    stubs = [p for p in wheel.names.source.paths if re.fullmatch(rf"{folder}(?:(?:/\w+)?/__init__)?\.pyi", p)]
    texts = map(wheel.text, [wheel.names.modules[module] or "", *stubs[:4]])
    spelt = any(re.search(rf"\b{re.escape(word)}\b", text) for text in texts)
    return spelt or wheel.definitions.get(word, "").startswith(f"{module}.") or None


def explain_argument(cause: Cause, sighting: Sighting, ticket: Ticket) -> Cause | None:
    keyword, missing, given = (sighting.values.get(key, "") for key in ("name", "missing", "given"))
    # A wrapper only hands its caller's arguments on.
    frames = (each for each in ticket.frames(sighting.line) if not re.search(r"\*\*\w*kw", each.source))
    caller = next(frames, Frame())
    function = sighting.values.get("function", "").removesuffix(".__init__")
    if function == "__init__" and (called := re.findall(r"(\w+)\(", caller.source)):
        function = called[0]  # Before Python 3.10, the error does not name the class.
    head, dot, method = function.partition(".")

    def accepts(names: Names, module: str, owner: str) -> bool | None:
        if keyword:
            return names.takes(module, owner + dot + method, keyword)
        found = names.find(module, owner + (dot + method or ".__init__")) or names.find(module, owner)
        if not (isinstance(found, Definition) and isinstance(found.node, Function)):
            return None
        arguments = found.node.args
        required = [each.arg for each in arguments.args[: len(arguments.args) - len(arguments.defaults)]]
        return len(arguments.args) >= int(given) if given else missing not in required

    what = f"{function}'s argument {keyword}" if keyword else f"this signature of {function}"
    return Lack(cause, ticket, what, caller).of_member(head, accepts, missing + given)


def _lineage(wheel: Wheel, head: str) -> list[tuple[str, str]]:
    """Returns the module and name of a function or class, and of its base classes in the same package."""
    places = [(wheel.definitions[head], head)] if head in wheel.definitions else []
    for module, name in places:
        for base in getattr(getattr(wheel.names.find(module, name), "node", None), "bases", ()):
            parent = wheel.names.find(module, ast.unparse(base))
            if isinstance(parent, Definition) and isinstance(parent.node, ast.ClassDef):
                places += {(parent.module, parent.node.name)} - {*places}
    return places


@dataclass(frozen=True)
class Lack:
    """Something that a caller needs, and that the installed version of another package does not have."""

    cause: Cause
    ticket: Ticket
    what: str
    caller: Frame = field(default_factory=Frame)

    def in_package(self, name: str, question: Question) -> Cause | None:
        """Returns the cause of a module or name that a package lacks, unless that is the user's own code."""
        ticket, releases, user = self.ticket, self.ticket.releases, self.caller.package
        if user != name and (change := releases.change(name, question)):
            return self.changed(change)
        is_known = ticket.known_provider(name.replace("-", "_")) or ticket.is_of_stack(name)
        if not (is_known or user or "-packages" in ticket.text(self.cause.lines[0])):
            return None
        has_it = releases.read(name, lambda wheel: releases.is_exact(wheel) and question(wheel))
        if not has_it and user != name:
            return self._unread(name)
        whose = "which its published wheel names" if has_it else "which is its own"
        return self.cause.refined(
            severity="warning",
            message=f"the installed files of {ticket.named(name)} lack {self.what}, {whose}",
            packages=(name,),
            fix=f"pip install --force-reinstall --no-deps {pinned(ticket.package(name))}",
            candidates=("files of two versions are mixed", "another copy is imported", "its wheel is faulty"),
            ask=f"python -m pip show --files {name}",
        )

    def of_member(self, head: str, test: MemberTest, detail: str = "") -> Cause | None:
        """Returns a cause if a package besides the caller's defines `head`, and a release passes `test`."""
        ticket, releases, caller, user = self.ticket, self.ticket.releases, self.caller, self.caller.package
        for name, is_tied in self._suspects(head):
            places = releases.read(name, lambda wheel: _lineage(wheel, head))
            if not places:
                continue

            def passes(wheel: Wheel, places: list[tuple[str, str]] = places) -> bool | None:
                answers = [test(wheel.names, *each) for each in places if wheel.names.has(*each)]
                return any(answers) or (answers[0] if answers else None)

            question = Question((self.what, detail, places), passes)
            if name == user and not releases.read(name, question):
                return None  # A package that fails on its own code has a bug.
            if name == user or (not caller.line and name in ticket.servers):
                continue  # That is a wrapper of the same name, or a server, which nothing else calls.
            change = releases.change(name, question)
            if change and not (change.is_upgrade and question(change.fails) is None):
                return self.changed(replace(change, proved=change.proved and is_tied))
            if user and (found := self._newer_class(name, places[0])):
                return found
        # Without wheels, only the names in the call tell whose function it is.
        call = f"{head} {caller.source} {caller.path}"
        for name in ticket.named_in(call) if user or not caller.line else ():
            is_pinned = "==" in (wanted := ticket.requirement(user, name)) and ticket.meets(wanted)
            is_other = name not in (user, ticket.framework, *ticket.servers) and ticket.is_of_stack(name)
            if is_other and not is_pinned and not releases.of(name):
                return self._unread(name)
        return None

    def changed(self, change: Change) -> Cause:
        """Returns the cause with the release that added or removed it, and the ways out that are solved."""
        ticket, name, user, later = self.ticket, change.package, self.caller.package, change.later.version
        event = f"came with {later}" if change.is_upgrade else f"was removed in {later}"
        doubts = []
        if not ticket.package(name).version:
            doubts = [f"{name} is older than {later}" if change.is_upgrade else f"{name} is {later} or later"]
            earlier = [wheel for wheel in ticket.releases.of(name) if wheel.version <= change.works.version]
            if not change.is_upgrade and (first := ticket.releases.first(earlier, change.question)):
                event = f"came with {first.version} and {event}"
                doubts.append(f"{name} is older than {first.version}")
            doubts.append("its files are mixed with another version's")
        fix = self.ways_out(change, self.callers_change())
        if not fix.startswith("take "):  # The caller asks for a version that lacks it.
            doubts = [f"the version of {name}", f"a bug in {user or 'the calling code'}"]
        used = f", and {ticket.named(user)} uses it" if user else ""
        message = f"{ticket.named(name)} lacks {self.what}, which {event}{used}"
        why = f"the wheel of {change.works} has it, and that of {change.fails.version} does not"
        basis = Basis.PROVED if change.proved and not doubts else Basis.READ
        return self.between(name, message=message, why=why, fix=fix, basis=basis, candidates=tuple(doubts))

    def between(self, name: str, **changes: Any) -> Cause:
        """Returns the cause as a misfit of this package and the caller's."""
        user = self.caller.package
        lines = (self.caller.line, *self.ticket.lines_of(name, user))
        ask = f"python -m pip show {name} {user}".strip()
        return self.cause.refined(packages=(name, user), lines=lines, ask=ask, **changes)

    def callers_change(self) -> Change | None:
        """Returns the first later release of the calling package whose file lacks the failing code."""
        caller, word = self.caller, re.split(r"[ .]", self.what)[-1]
        code = caller.source if word in caller.source and "import " not in caller.source else word
        change = self.ticket.releases.change(caller.package, _drops(caller.path, code), only_later=True)
        return change if change and change.is_upgrade else None

    def ways_out(self, *changes: Change | None) -> str:
        commands = {each.requirement: self.ticket.releases.install_command(each) for each in changes if each}
        solved = [f"take {wanted}: {command}" for wanted, command in commands.items() if command]
        unsolved = f"it takes {' or '.join(commands)}, which the ticket's other packages forbid"
        return ". Or ".join(solved) or f"{unsolved}: move them too"

    def _unread(self, name: str) -> Cause:
        """Returns the cause as far as it goes when no published release of the package shows the change."""
        ticket, user = self.ticket, self.caller.package
        who, wanted = ticket.named(user, "the calling code"), ticket.requirement(user, name)
        unmet = ticket.meets(wanted) is False
        released_with = f"install the version of {name} that {user or who} was released with"
        return self.cause.refined(
            severity="error" if unmet else "warning",
            message=f"{ticket.named(name)} is not a version that {who} works with: "
            f"they disagree on {self.what}",
            packages=(name, user),
            why=f"{who} requires {wanted}" if unmet else "",
            fix=install_advice(wanted, ticket.context) if unmet else released_with,
            lines=ticket.lines_of(name, user),
            candidates=() if unmet else (f"the version of {name}", f"a bug in {user or who}"),
            ask="python -m pip check; python -m pip list",
        )

    def _suspects(self, head: str) -> Iterator[tuple[str, bool]]:
        """Yields the packages that may define a name, likeliest first, and whether the code leads to each."""
        ticket, releases, caller, line = self.ticket, self.ticket.releases, self.caller, self.cause.lines[0]
        code = releases.read(caller.package, lambda wheel: wheel.text(caller.path)) or ""
        imported = map(ticket.known_provider, re.findall(r"^\s*(?:from|import) (\w+)", code, re.M))
        tied = [caller.package, *islice(ticket.traced(line), 4), *filter(None, imported)]
        words = f"{head} {caller.path} {caller.source}".lower()
        named = [ticket.provider(root) for root in ticket.modules if len(root) > 3 and root.lower() in words]
        shown, required = ticket.non_libraries, releases.read(caller.package, lambda w: w.required) or ()
        others = [*filter(ticket.is_of_stack, shown), *ticket.spec.support.mentioned, *required, *shown]
        seen = {""}
        for group in ([caller.package], tied, [*named, *ticket.spoken_of(line)], others):
            seen.update(names := [name for name in dict.fromkeys(group) if name not in seen][:_MOST_SUSPECTS])
            in_parallel(lambda name: releases.read(name, lambda wheel: wheel.definitions), names)
            yield from ((name, name in tied) for name in names)

    def _newer_class(self, name: str, place: tuple[str, str]) -> Cause | None:
        """Returns a cause if the class that the caller trips over is newer than the caller's own release."""
        ticket, releases, user = self.ticket, self.ticket.releases, self.caller.package
        question, wheels = Question(("has", *place), lambda wheel: wheel.names.has(*place)), releases.of(name)
        first, fixed = releases.first(wheels, question), self.callers_change()
        callers = fixed.fails if fixed and not ticket.package(user).version else releases.installed(user)
        new, old = (each and each.file.uploaded for each in (first, callers))
        if not (first and new and old and new > old):
            return None
        before = Question(("lacks", *place), lambda wheel: not question(wheel))
        fix = self.ways_out(fixed, Change(before, wheels[wheels.index(first) - 1], first, False))
        message = f"{place[1]} came with {first}, and {ticket.named(user)} is older and breaks on it"
        why = f"it reads {self.what}, which that class lacks"
        return self.between(name, message=message, why=why, fix=fix, basis=Basis.READ)


def _drops(path: str, code: str) -> Question:
    """A release without the file may only have moved the code, so it gives no answer."""
    return Question(
        ("drops", path, code), lambda w: code not in w.text(path) if path in w.names.source.paths else None
    )


def failed_import(ticket: Ticket) -> Cause | None:
    """Returns a cause if one package's top-level code fails in another, since no input is to blame there."""
    for number in ticket.clues.errors[:_MOST_ERRORS]:
        callee, *outer = [*islice(ticket.frames(number), 4), Frame()]
        caller = next((each for each in outer if each.package != callee.package), Frame())
        is_call = caller.function == "<module>" and not caller.source.startswith(("import ", "from "))
        is_lookup = callee.function.startswith("__getattr")  # Then the fact is a missing name.
        is_error = not (is_lookup or ticket.text(number).startswith("raise "))
        if is_call and is_error and callee.package and caller.package:
            return _refused_call(number, callee, caller, ticket)
    return None


def _refused_call(line: int, callee: Frame, caller: Frame, ticket: Ticket) -> Cause:
    """The callee's releases tell since when it refuses: since it has the quoted value, or else that line."""
    name, user = callee.package, caller.package
    value = next((each for each in _STRING.findall(caller.source) if f"'{each}'" in ticket.text(line)), "")
    message = f"{ticket.named(user)} cannot be imported with {ticket.named(name)}"
    cause = Cause(Finding(check="imports", severity="warning", message=message), (line,))
    lack, code = Lack(cause, ticket, value or caller.source, caller), f'"{value}"' if value else callee.source
    change = ticket.releases.change(name, _drops(callee.path, code)) if _STRING.search(code) else None
    if not change or change.is_upgrade:
        why = f"its top-level code fails in a call to {name}, so their versions may not fit"
        return lack.between(name, why=why, fix=f"install the version of {name} that {user} was released with")
    fixed = lack.callers_change()
    message += f", which has had {code[:60]} since {change.later.version}"
    why = f"{user} calls it from top-level code, and {callee.path} of {change.works} lacks that"
    basis = Basis.PROVED if change.proved and value and fixed and fixed.proved else Basis.READ
    return lack.between(name, message=message, why=why, fix=lack.ways_out(change, fixed), basis=basis)
