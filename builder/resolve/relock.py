"""Solves several targets, keeping locked versions and bytes where possible and making architectures agree."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from packaging.utils import canonicalize_name
from packaging.version import Version

from builder.errors import GpubakeError, Refused
from builder.http import CONNECTIONS
from builder.index.client import IndexClient
from builder.index.facts import WheelFacts, shipped_text
from builder.index.indexes import Indexes
from builder.index.listing import IndexFile
from builder.resolve.clashes import with_shared_files
from builder.resolve.options import LockOptions
from builder.resolve.policy import Policy, supplied_files
from builder.resolve.request import Request
from builder.resolve.solve import solve
from builder.spec.lock import Lock, LockedFile
from builder.spec.model import Spec
from builder.spec.stack import GIT, NO_INDEX, SUPPLIED
from builder.spec.target import Target

log = logging.getLogger(__name__)

_AGREEMENT_ROUNDS = 3


def relock(
    spec: Spec, client: IndexClient, due: Mapping[Target, list[Lock]], request: Request, options: LockOptions
) -> dict[Target, Lock]:
    """Returns a new lock for each target. `due` gives the locks whose versions it keeps; the last wins."""
    for file in chain.from_iterable(supplied_files(request).values()):
        client.download(file, client.identify(file)[0])  # A build finds it by its hash.
    requests = {target: _with_preferences(due[target], request, options) for target in due}
    indexes, locks = {target: Indexes(spec, target, client=client) for target in due}, {}
    for target in due:
        log.info("Resolving %s", target)
        locks[target] = solve(spec, target, indexes[target], requests[target])
    for _ in range(_AGREEMENT_ROUNDS):
        for target, lower in _newer_than_other_arches(locks).items():
            asked = requests[target]
            requests[target] = replace(asked, prefer={**asked.prefer, **lower}, first=(*asked.first, *lower))
            if requests[target].prefer != asked.prefer:
                locks[target] = solve(spec, target, indexes[target], requests[target])
    for target, lock in locks.items():
        _refuse_swaps(indexes[target], lock, due[target], Policy(spec, target, request).hashes, options)
    return locks


def _with_preferences(relatives: Sequence[Lock], request: Request, options: LockOptions) -> Request:
    moving = tuple(map(canonicalize_name, options.upgrade or ()))
    listed = [p for lock in relatives[-1:] for p in lock.packages if p.index not in NO_INDEX]
    # A package with a wheel for each platform has a long page, so those are fetched first.
    listed.sort(key=lambda package: package.filename.endswith("-any.whl"))
    request = replace(request, expected=tuple(package.name for package in listed))
    if options.upgrade == () or options.as_of:
        return request
    files = [file for lock in relatives for file in lock.files if file.name not in moving]
    kept = {p.name: p for lock in relatives for p in lock.packages if p.name not in moving}
    prefer = {file.name: file.version for file in (*files, *kept.values())}
    hashes = frozenset(file.sha256 for file in files)
    return replace(request, prefer=prefer, kept=kept, prefer_hashes=hashes, first=moving)


def _newer_than_other_arches(locks: Mapping[Target, Lock]) -> dict[Target, dict[str, str]]:
    """Returns, for each target, the older versions that another architecture had to take."""
    packages = [(target, p, Version(p.version)) for target, lock in locks.items() for p in lock.packages]
    unruled = defaultdict(list)
    for target, package, version in packages:
        if not package.rules:
            unruled[target.family, package.name].append(version)
    newer: dict[Target, dict[str, str]] = defaultdict(dict)
    for target, package, version in packages:
        if (oldest := min(unruled[target.family, package.name], default=version)) < version:
            newer[target][package.name] = str(oldest)
    return newer


def _refuse_swaps(
    indexes: Indexes, lock: Lock, earlier: Sequence[Lock], stated: set[str], options: LockOptions
) -> None:
    """Raises if `lock` has another hash for a file than earlier locks, unless --upgrade accepts that."""
    known: dict[tuple[str, str], list[LockedFile]] = defaultdict(list)
    for file in (file for each in earlier for file in each.files if file.index not in (SUPPLIED, GIT)):
        known[file.url or file.index, file.filename] += [] if file.is_folder else [file]
    refused = {}
    for file in lock.files:
        before = known[file.url or file.index, file.filename]
        if before and file.sha256 not in stated.union(each.sha256 for each in before):
            hashes = f"was {before[-1].sha256}, and is now {file.sha256}"
            line = f"{file.filename} from {file.url or f'the index {file.index}'} {hashes}"
            if _may_replace(indexes, options, before[-1]):
                log.warning("%s", line)
            else:
                refused[line] = f"--upgrade {file.name}"
    if refused:
        accept = f"accept the new one with `gpubake lock {' '.join(dict.fromkeys(refused.values()))}`"
        message = f"an index serves other bytes under the name of a file that is locked for {lock.target}"
        raise Refused(message, details=refused, ways_out=["restore the file on the index", accept])


def _may_replace(indexes: Indexes, options: LockOptions, old: LockedFile) -> bool:
    """A bare --upgrade moves to a later upload that is listed beside the locked one, and not in its place."""
    if options.upgrade != ():
        return any(canonicalize_name(name) == old.name for name in options.upgrade or ())
    return not old.url and any(file.sha256 == old.sha256 for file in indexes.listing(old.index, old.name))


def shipped_facts(spec: Spec, client: IndexClient, new: Mapping[Target, Lock], others: Sequence[Lock]) -> str:
    """Returns the text of facts.jsonl for these locks, so that another machine need not read their wheels.

    That machine takes them on trust, so none may rest on a single answer of an index.
    """
    facts: dict[str, WheelFacts] = {}
    read: list[IndexFile] = []
    for lock in others:
        indexes = Indexes(spec, lock.target, client=client)
        for file in lock.files:
            if known := client.store.get_shipped(file.sha256):
                facts[file.sha256] = known
            elif client.store.get(file.sha256):
                with suppress(GpubakeError):  # This run was not asked to reach that lock's indexes.
                    read.append(indexes.locate(file))
                    facts[file.sha256] = indexes.facts(read[-1])
    for target, lock in new.items():
        indexes = Indexes(spec, target, client=client)
        wheels = [indexes.locate(package) for package in lock.packages if not package.source]
        donors = [indexes.locate(runtime.donor) for runtime in lock.private_runtimes]
        read += [*wheels, *donors]
        for each in (*with_shared_files(client, wheels).values(), *map(indexes.facts, donors)):
            listed = (facts[each.sha256].files if each.sha256 in facts else {}) | each.files
            facts[each.sha256] = each.model_copy(update={"files": dict(sorted(listed.items()))})
    distinct = {file.sha256: file for file in read if file.sha256}
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        confirmed = dict(zip(distinct, pool.map(client.confirm, distinct.values()), strict=True))
    return shipped_text(each for sha256, each in facts.items() if confirmed.get(sha256, True))
