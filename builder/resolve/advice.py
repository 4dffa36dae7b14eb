"""What users should know about a lock: the rules that cost them something, and those that did nothing."""

from collections.abc import Iterator, Sequence

from builder.spec.lock import Lock
from builder.spec.model import Spec
from builder.spec.rules import Rule


def quote_rule(spec: Spec, rule: Rule) -> list[str]:
    lines = [f"rule {rule.id} ({spec.where(rule)}): {rule.reason}"]
    if rule.source:
        lines.append(f"  see {rule.source}")
    if rule.until:
        lines.append(f"  until {rule.until}")
    return lines


def advice(spec: Spec, lock: Lock) -> list[str]:
    """One paragraph for each rule that took something away."""
    paragraphs = []
    for rule in spec.rules_for(lock.target):
        shaped = [f"{p.name} {p.version}" for p in lock.packages if rule.id in p.rules]
        runtimes = [runtime for runtime in lock.private_runtimes if runtime.rule == rule.id]
        if not shaped or not (rule.caveat or runtimes):
            continue
        lines = [f"Rule {rule.id} applies to {lock.target}, and gives it {', '.join(shaped)}."]
        lines.append(f"  why: {rule.reason} ({spec.where(rule)})")
        lines += [
            f"  runtime: it gets a private {each.library} from {each.donor.name} {each.donor.version}"
            for each in runtimes
        ]
        if rule.caveat:
            lines.append(f"  lacks: {rule.caveat}")
        lines.append(f"  to lift it: {', or '.join(_ways_to_lift(spec, lock, rule))}")
        paragraphs.append("\n".join(lines))
    return paragraphs


def _ways_to_lift(spec: Spec, lock: Lock, rule: Rule) -> Iterator[str]:
    if rule.when.gpu:
        current = spec.gpus[rule.when.gpu[0]].sm
        others = [
            n for n, gpu in spec.gpus.items() if lock.target.arch in gpu.arch and n not in rule.when.gpu
        ]
        if others:
            nearest = min(others, key=lambda name: abs(spec.gpus[name].sm - current))
            yield f"name another GPU (--gpu {nearest}; GPU={nearest} with make)"
    yield f"pass --without-rule {rule.id}"


def idle_rules(spec: Spec, locks: Sequence[Lock]) -> list[str]:
    """Rules that apply to some of these targets and touch nothing in any: a typo, or a rule past its time."""
    used = {rule for lock in locks for p in (*lock.packages, *lock.build_packages) for rule in p.rules}
    in_scope = {rule.id for lock in locks if not spec.stack.as_found for rule in spec.rules_for(lock.target)}
    return [
        f"rule {rule.id} ({spec.where(rule)}) matches nothing; correct it, remove it, or mark it optional"
        for rule in spec.rules
        if (rule.id in in_scope and rule.id not in used and not rule.optional) or not _reachable(spec, rule)
    ]


def _reachable(spec: Spec, rule: Rule) -> bool:
    """Whether any declared CUDA version and GPU fall in the rule's scope."""
    when = rule.when
    if when.gpu and when.arch and not any(set(when.arch) & set(spec.gpus[name].arch) for name in when.gpu):
        return False
    return any(when.holds(cuda=cuda) is not False for cuda in spec.cuda)
