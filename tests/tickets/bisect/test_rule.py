"""A rule from a bisect, pasted as it is printed, keeps the bad set out of a lock."""

import tomllib

import pytest

from builder.inventory.diff import Change
from builder.tickets.bisect.bisect import rule_for

REASON = 'this fails: python -c "import a\\b"\n\x1b[[rules]]'


def change(name, before="1", after="2"):
    return Change(name, before, after, "changed")


@pytest.fixture
def paste(project, index):
    index.add("app", "1", requires=["a", "b"])
    index.add("uv", "1")
    for name in "abc":
        index.add(name, "1")
        index.add(name, "2")
    return lambda *culprits: project.write("pasted.toml", rule_for(culprits, REASON))


def locked(project, *requirements):
    versions = project.versions(*(f"--require={each}" for each in requirements))
    return versions["a"], versions["b"]


def test_one_culprit_is_avoided_and_refused(project, paste):
    assert locked(project) == ("2", "2")
    pasted = paste([change("a")])
    assert locked(project) == ("1", "2")
    assert "bisect-a-2" in project.refusal("--require", "a==2")
    assert tomllib.loads(pasted.read_text())["rules"][0]["reason"] == REASON


def test_of_two_culprits_either_is_allowed_and_both_are_refused(project, paste):
    paste([change("a")], [change("b")])
    assert locked(project) != ("2", "2")
    assert locked(project, "a==2") == ("2", "1")
    assert locked(project, "b==2") == ("1", "2")
    assert "bisect-a-2-b-2" in project.refusal("--require", "a==2", "--require", "b==2")


def test_three_culprits_are_refused(project, paste):
    paste(*([change(name)] for name in "abc"))
    assert "bisect-" in project.refusal(*(f"--require={name}==2" for name in "abc"))


def test_a_build_that_lost_its_local_tag_leaves_the_tagged_one_allowed(project, index, paste):
    index.add("a", "2+own")
    paste([change("a", "2+own", "2")])
    assert locked(project) == ("2+own", "2")


def test_a_rule_names_only_what_versions_can_tell_apart():
    removed, rebuilt, odd = change("a", "1", None), change("b", "1", "1"), change("c", "1", "nightly")
    assert rule_for([[removed], [rebuilt], [odd]], REASON) is None
    assert 'forbid = "d==2"' in rule_for([[removed], [rebuilt, change("d", None)]], REASON)
