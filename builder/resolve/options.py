"""The options that shape a lock, besides its target."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time
from pathlib import Path

from builder.address import quotable
from builder.errors import BadInput
from builder.files import sha256_of
from builder.resolve.request import AskBackend, Request
from builder.resolve.sources.tree import SourceTree
from builder.spec.environment import parse_requirement


@dataclass(frozen=True, kw_only=True)
class LockOptions:
    upgrade: tuple[str, ...] | None = None
    """Packages to move to their newest version; empty for all of them."""
    as_of: datetime | None = None
    wheels: tuple[Path, ...] = ()
    sources: tuple[SourceTree, ...] = ()
    require: tuple[str, ...] = ()
    offline: bool = False
    ship_facts: bool = False
    """Whether to bring constraints/facts.jsonl up to date too."""
    follow_gpubake: bool = False
    """Whether to solve again when only settings inherited from gpubake have changed. `lock` does."""
    ask_backend: AskBackend | None = None
    """Without it, a source whose metadata only its back end knows cannot be solved anew."""

    @property
    def one_off(self) -> bool:
        """Whether the lock holds more than constraints/ says. It then goes under build/."""
        return bool(self.wheels or self.sources or self.require)


def parse_date(text: str) -> datetime:
    """Returns the moment that the text names. A day means its last moment, in UTC."""
    try:
        if "T" not in text.upper() and ":" not in text:
            return datetime.combine(date.fromisoformat(text.strip()), time.max, UTC)
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise BadInput(f"{text!r} is not a date such as 2026-01-31 or 2026-01-31T12:00Z") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def request_for(options: LockOptions) -> Request:
    """Returns the solver's request: requirements are checked, and folders become their wheels."""
    for text in options.require:
        requirement = parse_requirement(text)
        if requirement is None or requirement.url:
            raise BadInput(f"--require {quotable(text)!r} is not a requirement such as 'name==1.2'")
    wheels: list[Path] = []
    for path in options.wheels:
        inside = sorted(path.rglob("[!.]*.whl")) if path.is_dir() else [path]
        if not inside:
            raise BadInput(f"--wheel {path} holds no wheel")
        wheels += inside
    request = Request(require=options.require, sources=options.sources, ask_backend=options.ask_backend)
    return replace(request, as_of=options.as_of, wheels={path: sha256_of(path) for path in wheels})
