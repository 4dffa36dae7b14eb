"""Both searches against trying every assignment, on seeded graphs with cycles, extras and CUDA majors."""

import itertools
import os
import random

import pytest
from packaging.requirements import Requirement

from builder.errors import NoSolution
from builder.index.indexes import Indexes
from builder.resolve import search
from builder.resolve import solve as solver
from builder.spec.project import Project
from builder.spec.select import Choice, select_target
from tests.helpers.project import AMD64, PaperProject, linking
from tests.helpers.wheels import make_wheel

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", "120"))


def random_graph(seed):
    dice = random.Random(seed)
    names = list("abcde"[: dice.randint(3, 5)])

    def requirement():
        clause = dice.choice(["", "", ">=", "<=", "==", "!="])
        return (
            dice.choice(names) + dice.choice(["", "", "", "[x]"]) + (clause and clause + dice.choice("123"))
        )

    wheels = {
        (name, version): {
            "": [requirement() for _ in range(dice.choice([0, 1, 2, 2, 3]))],
            "x": [requirement() for _ in range(dice.choice([0, 1]))],
            "cuda": dice.choice([None] * 7 + [12, 13]),
        }
        for name in names
        for version in "123"
        if dice.random() < 0.92
    }
    together = dice.sample(names, 2) if dice.random() < 0.3 else []
    return names, wheels, [requirement() for _ in range(dice.randint(1, 2))], together


def reached(assignment, wheels, roots, together):
    """The packages that the roots reach, or None if the assignment breaks something on the way."""
    queue, seen = list(roots), set()
    while queue:
        requirement = Requirement(queue.pop())
        version = assignment.get(requirement.name)
        wheel = wheels.get((requirement.name, version))
        if not wheel or wheel["cuda"] == 12 or version not in requirement.specifier:
            return None
        for extra in {"", *requirement.extras}:
            if (requirement.name, extra) not in seen:
                seen.add((requirement.name, extra))
                queue += wheel[extra]
    names = {name for name, _ in seen}
    return names if len({assignment[name] for name in names & set(together)}) <= 1 else None


@pytest.mark.parametrize("resolvelib_first", [True, False])
def test_answers_equal_exhaustive_search(tmp_path, monkeypatch, resolvelib_first):
    monkeypatch.setenv("GPUBAKE_INDEX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUBAKE_NO_SHIPPED_FACTS", "1")
    if not resolvelib_first:
        monkeypatch.setattr(solver, "quick_search", lambda graph: None)
    solved = 0
    for seed in range(GRAPHS):
        names, wheels, roots, together = random_graph(seed)
        folder = tmp_path / str(seed)
        for (name, version), wheel in wheels.items():
            requires = [*wheel[""], *(f"{each}; extra == 'x'" for each in wheel["x"])]
            files = linking(wheel["cuda"], f"{name}/engine.so") if wheel["cuda"] else None
            make_wheel(folder / "wheels", name, version, requires=requires, files=files, tag=AMD64)
        project = PaperProject(folder, roots)
        if together:
            project.rule("pair", f"together = {together}")
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", str(folder / "wheels"))
        spec = Project(folder).spec
        target = select_target(spec, Choice(arch="amd64"))

        assignments = (dict(zip(names, v, strict=True)) for v in itertools.product("123", repeat=len(names)))
        solvable = any(reached(each, wheels, roots, together) for each in assignments)
        try:
            answer = {p.name: p.version for p in solver.solve(spec, target, Indexes(spec, target)).packages}
        except NoSolution as refusal:
            assert not solvable, f"seed {seed}: a false refusal"
            assert refusal.details[0].startswith("the stack requires"), f"seed {seed}"
        else:
            assert reached(answer, wheels, roots, together) == set(answer), (
                f"seed {seed}: an invalid solution"
            )
            solved += 1
    assert GRAPHS * 0.2 < solved < GRAPHS * 0.9, "the graphs should be of both kinds"


def test_a_graph_too_large_for_resolvelib_gets_the_same_lock(project, index, monkeypatch):
    index.add("app", "1", requires=["a", "b", "c"])
    for name, version in itertools.product("ab", "12"):
        index.add(name, version)
    index.add("c", "1", requires=["a<2"])
    spec = Project(project.root).spec
    target = select_target(spec, Choice(arch="amd64"))
    searched = []
    complete_search = solver.complete_search
    monkeypatch.setattr(solver, "complete_search", lambda graph: searched.append(1) or complete_search(graph))
    expected = solver.solve(spec, target, Indexes(spec, target))
    assert not searched and [p.version for p in expected.packages] == ["1", "1", "2", "1"]
    monkeypatch.setattr(search, "_MAX_NODES", 2)
    assert solver.solve(spec, target, Indexes(spec, target)) == expected and searched
