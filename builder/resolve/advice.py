"""Notices about a lock: the rules that shaped it, those that match nothing, and its stray files."""

from collections.abc import Iterator, Sequence

from builder.spec.fields import covers
from builder.spec.lock import STRAY, Lock
from builder.spec.model import Spec
from builder.spec.rules import Rule


def quote_rule(spec: Spec, rule: Rule) -> list[str]:
    """Returns the lines that cite a rule in a message: its place, reason, source and end."""
    lines = [f"rule {rule.id} ({spec.where(rule)}): {rule.reason}"]
    lines += [f"  see {rule.source}"] if rule.source else []
    return lines + ([f"  until {rule.until}"] if rule.until else [])


def _shaping(spec: Spec, lock: Lock) -> Iterator[tuple[Rule, str]]:
    """Yields each rule that the lock's packages are marked with, and those packages."""
    for rule in spec.rules_for(lock.target):
        if shaped := [f"{p.name} {p.version}" for p in lock.packages if rule.id in p.rules]:
            yield rule, ", ".join(shaped)


def advice(spec: Spec, lock: Lock) -> list[str]:
    """Returns a paragraph for each rule in the lock that has a caveat or adds a private runtime."""
    paragraphs = []
    for rule, shaped in _shaping(spec, lock):
        runtimes = [runtime for runtime in lock.private_runtimes if runtime.rule == rule.id]
        if not (rule.caveat or runtimes):
            continue
        lines = [f"Rule {rule.id} applies to {lock.target}, and gives it {shaped}."]
        lines.append(f"  why: {rule.reason} ({spec.where(rule)})")
        for each in runtimes:
            donor = f"{each.donor.name} {each.donor.version}"
            lines.append(f"  runtime: it gets a private {each.library} from {donor}")
        lines += [f"  lacks: {rule.caveat}"] if rule.caveat else []
        lines.append(f"  to lift it: {', or '.join(_ways_to_lift(spec, lock, rule))}")
        paragraphs.append("\n".join(lines))
    return paragraphs


def applied_rules(spec: Spec, lock: Lock) -> list[str]:
    """Returns a line for each rule that may make the lock differ from what another installer would take."""
    cuda = lock.target.cuda
    toolkit = [p.name for p in lock.packages if any(each.startswith(f"CUDA {cuda}:") for each in p.why)]
    place = toolkit and spec.place("cuda", cuda, "toolkit")
    lines = [f"The toolkit of CUDA {cuda} adds {', '.join(toolkit)} ({place})"] if toolkit else []
    for rule, shaped in _shaping(spec, lock):
        if (spec.places["rules", rule.id].packaged or not rule.optional) and _has_cause(rule, lock):
            verb = "replaces a requirement, and gives" if rule.override or rule.replace else "applies to"
            verb = "takes a requirement from" if rule.drop and not rule.override else verb
            lines.append(f"Rule {rule.id} {verb} {shaped}: {rule.reason} ({spec.where(rule)})")
    return lines


def _has_cause(rule: Rule, lock: Lock) -> bool:
    """A `pair` marks its second package in any lock. It binds only beside the versions that it is `of`."""
    wanted = [each.of for each in rule.pair if not (rule.pin or rule.forbid)]
    return not wanted or any(covers(of, p.name, p.version) for of in wanted for p in lock.packages)


def stray_files(lock: Lock) -> list[str]:
    return [
        f"{' and '.join((*clash.losers, clash.winner))} own {clash.paths[0]}"
        f"{f' and {len(clash.paths) - 1} more' * (len(clash.paths) > 1)} with different bytes; "
        f"nothing imports such a file, so that of {clash.winner} stays"
        for clash in lock.clashes
        if clash.rule == STRAY
    ]


def _ways_to_lift(spec: Spec, lock: Lock, rule: Rule) -> Iterator[str]:
    others = [n for n, gpu in spec.gpus.items() if lock.target.arch in gpu.arch and n not in rule.when.gpu]
    if rule.when.gpu and others:
        nearest = min(others, key=lambda name: abs(spec.gpus[name].sm - spec.gpus[rule.when.gpu[0]].sm))
        yield f"name another GPU (--gpu {nearest}; GPU={nearest} with make)"
    yield f"pass --without-rule {rule.id}"


def unused_rules(spec: Spec, locks: Sequence[Lock]) -> list[str]:
    """Returns a warning for each rule that applies to these targets and touches no package in them."""
    used = {rule for lock in locks for p in (*lock.packages, *lock.build_packages) for rule in p.rules}
    in_scope = {rule.id for lock in locks if not spec.stack.as_found for rule in spec.rules_for(lock.target)}
    in_scope -= {rule.id for rule in spec.rules if not rule.solves}
    return [
        f"rule {rule.id} ({spec.where(rule)}) matches nothing; correct it, remove it, or mark it optional"
        for rule in spec.rules
        # gpubake's rules, and those of a package's own file, are for many stacks.
        if not (place := spec.places["rules", rule.id]).packaged and "/packages/" not in place.file
        if (rule.id in in_scope and rule.id not in used and not rule.optional) or not _has_targets(spec, rule)
    ]


def _has_targets(spec: Spec, rule: Rule) -> bool:
    """Returns whether any declared CUDA version and GPU fall in the rule's scope."""
    when = rule.when
    if when.gpu and when.arch and not any(set(when.arch) & set(spec.gpus[name].arch) for name in when.gpu):
        return False
    return any(when.holds(cuda=cuda) is not False for cuda in spec.cuda)
