"""Runs the programs of one package in one process, since importing it can take as long as compiling."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from builder.checks.live.session import ProbeSession, Task, TaskResult


def run(
    session: ProbeSession, tasks: Mapping[str, Task], *, volume: str, user: str | None = None
) -> dict[str, TaskResult]:
    """Returns each task's result, as `session.run` does.

    A program that does not succeed in a shared process runs again alone, so a fault is never another's.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name, task in tasks.items():
        groups[f"programs of {task.group}" if task.group else name].append(name)
    shared = {label: names for label, names in groups.items() if names[1:]}
    merged = {
        label if label in shared else names[0]: _merged(tasks, names) if label in shared else tasks[names[0]]
        for label, names in groups.items()
    }
    results = session.run(merged, volume=volume, user=user)
    for label, names in shared.items():
        whole = results.pop(label)
        done = (name for name in names if name in whole.seen)
        results |= {name: replace(whole, task=name, status=0, seen=whole.seen[name]) for name in done}
    if unfinished := {name: task for name, task in tasks.items() if name not in results}:
        results |= session.run(unfinished, volume=volume, user=user)
    return results


def _merged(tasks: Mapping[str, Task], names: list[str]) -> Task:
    programs = {name: tasks[name].arguments for name in names}
    return Task("toolkit.programs_in_turn", {"programs": programs}, sum(tasks[name].steps for name in names))
