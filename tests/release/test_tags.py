"""Which images a release has, what they are called, and how tags are set. No engine is needed."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial
from pathlib import Path

import pytest
from pydantic import ValidationError

from builder.errors import BadInput, Refused
from builder.registry.client import Denied, Registry
from builder.registry.reference import Reference
from builder.release.tags import (
    Tag,
    TagMove,
    previous_tag,
    release_tags,
    release_targets,
    require_distinct,
    set_tags,
)
from builder.spec.project import Project
from builder.spec.publish import Publish
from builder.spec.select import Choice, select_target
from tests.helpers.registries import Front, put_image
from tests.helpers.stand_ins import ECR, GITLAB, HARBOR, StandIn

SPEC = Project(Path(__file__).parents[2]).spec
DAY = date(2026, 3, 4)
REVISION = "0123456789abcdef0123456789abcdef01234567"


def target(**choice):
    return select_target(SPEC, Choice(**{"release": "0.5.22", "arch": "amd64", **choice}))


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({}, ["cu130-amd64", "cu130-arm64", "cu130-gb200-arm64"]),
        ({"arch": "x86_64"}, ["cu130-amd64"]),
        ({"arch": "arm64"}, ["cu130-arm64", "cu130-gb200-arm64"]),
        ({"gpu": "none"}, ["cu130-amd64", "cu130-arm64"]),
        ({"gpu": "GB200"}, ["cu130-gb200-arm64"]),
        ({"gpu": "gb300"}, ["cu130-arm64"]),
        ({"without_rules": ("gb200-mooncake",)}, ["cu130-amd64", "cu130-arm64"]),
        ({"features": ("nixl",)}, ["cu130-nixl-amd64", "cu130-nixl-arm64", "cu130-gb200-nixl-arm64"]),
        ({"release": "0.5.99"}, ["cu130-amd64", "cu130-arm64", "cu130-gb200-arm64"]),
        ({"release": "0.5.7", "cuda": "12.8"}, ["cu128-amd64"]),
    ],
)
def test_a_target_narrows_the_matrix(choice, names):
    found = release_targets(SPEC, Choice(**{"release": "0.5.22", **choice}), partial(select_target, SPEC))
    assert [each.name.partition("-")[2] for each in found] == names


def test_the_shipped_templates():
    def names(each, revision=None):
        return [tag.name for tag in release_tags(SPEC.publish, each, revision, DAY)]

    assert names(target()) == ["v0.5.22-cu130"]
    assert names(target(arch="arm64")) == ["v0.5.22-cu130-gb200"]
    assert names(target(), REVISION) == ["nightly-dev-cu13-20260304-01234567"]
    assert names(target(arch="arm64"), REVISION) == ["nightly-dev-cu13-20260304-01234567-gb200"]
    assert names(target(release="1.0+own.1")) == ["v1.0-own.1-cu130"]


@pytest.mark.parametrize(
    "template", ["{relase}", "{date}", "{release.__class__}", "{}", "a/b", "{", "-a", ""]
)
def test_a_bad_template_is_refused(template):
    with pytest.raises(ValidationError):
        Publish.model_validate({"release": {"fixed": template}})


def test_two_families_cannot_share_a_tag():
    with pytest.raises(BadInput, match="would both be tagged latest"):
        require_distinct([("plain", Tag("latest", False)), ("gb200", Tag("latest", False))])


def test_the_previous_release_is_of_the_same_family():
    tags = [
        "v0.5.9-cu130",
        "v0.5.21-cu130",
        "v0.5.23-cu130",
        "v0.5.21.post1-cu129",
        "v0.5.11-cu130-gb200",
        "x",
    ]
    assert previous_tag(SPEC.publish, target(), False, DAY, tags) == "v0.5.21-cu130"
    assert previous_tag(SPEC.publish, target(arch="arm64"), False, DAY, tags) == "v0.5.11-cu130-gb200"
    assert previous_tag(SPEC.publish, target(release="0.5.1"), False, DAY, tags) is None
    assert previous_tag(SPEC.publish, target(), True, DAY, tags) == "v0.5.21-cu130"
    tags += [f"nightly-dev-cu13-2026030{n}-{9 - n}0000000" for n in (1, 2, 5)]
    assert previous_tag(SPEC.publish, target(), True, DAY, tags) == "nightly-dev-cu13-20260302-70000000"


@pytest.fixture
def front(registry):
    with Front(registry.host) as served:
        yield served


def rival(front, name, tags=(("one", True), ("two", True), ("latest", False))):
    """A function that tags an image of its own, and that image's digest."""
    repository = Reference.parse(f"{front.host}/app")
    manifest = Registry().manifest(repository.at(put_image(f"{repository}:{name}", content=name.encode())))
    moves = [TagMove(Tag(*tag), manifest) for tag in tags]
    return lambda force=False: set_tags(Registry(), repository, moves, force), manifest.digest


def tagged(front):
    found = [Registry().find(Reference.parse(f"{front.host}/app:{tag}")) for tag in ("one", "two", "latest")]
    return [each and each.digest for each in found]


def test_one_taken_tag_stops_them_all_unless_forced(front):
    first, old = rival(front, "a", [("two", True), ("latest", False)])
    second, new = rival(front, "b")
    first()
    with pytest.raises(Refused, match="app:two is released already"):
        second()
    assert tagged(front) == [None, old, old]
    second(force=True)
    assert tagged(front) == [new] * 3
    front.requests.clear()
    second()
    assert all(request.startswith(("GET", "HEAD")) for request in front.requests)
    third, newest = rival(front, "c", [("latest", False)])
    third()
    assert tagged(front) == [new, new, newest]


@pytest.mark.parametrize("refusal", [ECR, GITLAB, HARBOR])
def test_with_immutable_tags_one_of_two_that_race_gets_every_tag(front, refusal):
    rivals = [rival(front, name) for name in "ab"]
    both, immutable = threading.Barrier(2), StandIn(refusal)
    arrivals = itertools.count()

    def intercept(request):  # Both have seen the first tag free.
        if request.command == "PUT" and request.path.endswith("/one") and next(arrivals) < 2:
            both.wait(10)
        return immutable(request)

    front.intercept = intercept
    with ThreadPoolExecutor() as pool:
        outcomes = [each.exception() for each in [pool.submit(run) for run, _ in rivals]]
    assert sorted(type(each).__name__ for each in outcomes) == ["NoneType", "Refused"]
    assert tagged(front) == [rivals[outcomes.index(None)][1]] * 3


def test_a_tag_that_was_taken_meanwhile_is_not_overwritten(front):
    run, digest = rival(front, "a")
    front.intercept = lambda r: (
        r.command == "PUT" and "/one" in r.path and not put_image(f"{front.behind}/app:two")
    )
    with pytest.raises(Refused, match="app:two is released already"):
        run()
    assert tagged(front)[1] not in (None, digest)


def test_a_write_whose_answer_was_lost_counts_on_gitlab(front):
    run, digest = rival(front, "a")
    gitlab = StandIn(GITLAB)
    front.intercept = lambda r: gitlab(r, answer_with=503)
    run()
    assert gitlab.refused == ["one", "two", "latest"]
    assert tagged(front) == [digest] * 3


def test_a_denied_new_tag_is_not_taken_for_an_immutable_one(front):
    run, _ = rival(front, "a")
    front.intercept = lambda r: r.command == "PUT" and r.answer(403)
    with pytest.raises(Denied):
        run()


def test_a_push_from_outside_is_noticed(front):
    run, _ = rival(front, "a")
    front.intercept = lambda r: (
        r.command == "PUT" and "/two" in r.path and not put_image(f"{front.behind}/app:one")
    )
    with pytest.raises(Refused, match=r"something else moved \S+app:one"):
        run()
