"""Each outcome of `gpubake bisect`, with folders for the ends and a function for the command."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from builder.inventory.subject import ImageOrFolder
from builder.tickets.bisect import bisect
from builder.tickets.bisect.command import Run, Runner
from tests.helpers.cli import gpubake
from tests.helpers.subjects import package, write_folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """run(status) bisects a and b. An image is named by its changed packages, and BAD is "a b !"."""

    def end(name, version, image):
        files = {"/etc/os-release": "ID=debian\n", "/usr/lib/marker": version, "/bin/sh": ""}
        write_folder(tmp_path / name, files | package("a", version) | package("b", version))
        subject, engine = ImageOrFolder(name, tmp_path / name), SimpleNamespace(host=str(tmp_path))
        same = {"arch": "amd64", "user": "", "workdir": "/", "stated": None, "caveats": [], "engine": engine}
        return SimpleNamespace(name=name, image=image, subject=subject, **same)

    def images(good, bad, groups):
        def build(applied):
            return " ".join(change.name for number in applied for change in groups[number].changes)

        return nullcontext(SimpleNamespace(build=build))

    ends = end("good", "1", ""), end("bad", "2", "a b !")
    monkeypatch.setattr(bisect, "open_ends", lambda *_: ends)
    monkeypatch.setattr(bisect, "StepImages", images)

    def bisected(status, *options):
        monkeypatch.setattr(
            Runner, "_in_container", lambda _, image, end: Run(status=status(image), output=())
        )
        return gpubake("bisect", "good", "bad", "--run", "test", *options).stdout

    return bisected


@pytest.mark.parametrize(
    ("status", "outcome", "shown"),
    [
        (lambda image: None, "good-fails", "timed out"),
        (lambda image: 0, "bad-passes", "passes on BAD too"),
        (lambda image: 125 if image else 0, "inconclusive", "cannot test BAD"),
        (lambda image: int("b" in image), "found", 'forbid = "b==2"'),
        (lambda image: int("a" in image and "b" in image), "found", "These 2 changes together"),
        (lambda image: int("!" in image), "outside", "/usr/lib/marker"),
        (lambda image: 1 if "!" in image else 125 if image else 0, "inconclusive", "No set of changes"),
        (lambda image: 139 if image else 0, "aborted", "as after SIGSEGV"),
    ],
)
def test_each_outcome_is_put_into_words(run, status, outcome, shown):
    assert json.loads(run(status, "--json"))["outcome"] == outcome
    assert shown in run(status)


def test_an_aborted_search_resumes_and_a_finished_one_does_not(run):
    def resumed(status, *options):
        return [each["resumed"] for each in json.loads(run(status, "--json", *options))["runs"]]

    def aborting(image):
        return 1 if "!" in image else 130 if image else 0

    assert resumed(aborting) == resumed(aborting, "--restart") == [False] * 3
    assert resumed(lambda image: int("a" in image)) == [True, True, False]
    assert resumed(lambda image: int("a" in image)) == [False] * 3
