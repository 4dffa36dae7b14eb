import random

import pytest

from builder.errors import NetworkError
from builder.registry.client import NotFound, Registry, Unreachable
from builder.registry.reference import Reference
from builder.release.released import attach, read_attached
from tests.helpers.registries import Front, put_image


@pytest.mark.parametrize("docker", [False, True])
def test_reads_both_families_of_media_types(registry, docker):
    reference = Reference.parse(f"{registry.host}/types:{docker}")
    digest = put_image(str(reference), docker=docker)
    assert Registry().manifest(reference).digest == digest
    assert Registry().architectures(reference) == ["amd64", "arm64"]
    assert Registry().image(reference, "arm64").arch == "arm64"


def test_what_is_missing_is_named(registry):
    reference = Reference.parse(f"{registry.host}/single:1")
    put_image(str(reference), ["amd64"], index=False)
    with pytest.raises(NotFound, match="no image for arm64; it has amd64"):
        Registry().image(reference, "arm64")
    with pytest.raises(NotFound, match="single:2 is not in the registry"):
        Registry().manifest(reference.tagged("2"))


def test_passing_failures_are_tried_again_and_lasting_ones_are_not(front, image):
    statuses = [503, 429, 500]
    front.intercept = lambda request: statuses and request.answer(statuses.pop(), headers={"Retry-After": 0})
    assert Registry().manifest(image).is_index
    assert len(front.requests) == 4
    front.intercept = lambda request: request.answer(405, b'{"errors": [{"code": "UNSUPPORTED"}]}')
    with pytest.raises(NetworkError, match="UNSUPPORTED"):
        Registry().manifest(image)
    assert len(front.requests) == 5


def test_a_registry_that_is_gone(registry):
    with Front(registry.host) as front:
        pass
    with pytest.raises(Unreachable, match="does not answer: Connection refused"):
        Registry(attempts=1).manifest(Reference.parse(f"{front.host}/app:1"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on(front, image, ranges):
    data = random.Random(0).randbytes(5 * 2**20)
    blob = Registry().put_blob(image, data, "application/octet-stream")
    cuts = [3 * 2**19] * 2

    def intercept(request):
        if not ranges:
            del request.headers["Range"]
        status, body, headers = request.fetch()
        return request.answer(status, body[: cuts.pop()] if cuts else body, headers)

    front.intercept = intercept
    assert Registry().open_blob(image, blob).read() == data
    assert not cuts


def test_an_upload_that_broke_off_is_started_again(front, image):
    statuses = [416, 502]
    front.intercept = lambda request: request.command == "PUT" and statuses and request.answer(statuses.pop())
    assert Registry().blob(image, Registry().put_blob(image, b"data", "text/plain")) == b"data"
    assert [request.split()[0] for request in front.requests[:6]] == [
        "HEAD",
        "POST",
        "PUT",
        "PUT",
        "POST",
        "PUT",
    ]


def test_wrong_bytes_are_refused(front, image):
    found = Registry().image(image, "amd64")

    def intercept(request):
        status, body, headers = request.fetch()
        return request.answer(status, body[:-1] + b" ", headers)

    front.intercept = intercept
    with pytest.raises(NetworkError, match="other bytes"):
        Registry().manifest(found.reference)
    with pytest.raises(NetworkError, match="other bytes"):
        Registry().open_blob(image, found.manifest.layers[0]).read()


@pytest.mark.parametrize("mounted", [True, False])
def test_a_copy_keeps_every_digest(front, image, registry, mounted):
    copy = Reference.parse(f"{front.host if mounted else registry.host}/copy-{int(mounted)}")
    manifest = Registry().copy(image, copy)
    assert manifest.digest == Registry().manifest(image).digest
    layer = Registry().image(copy.at(manifest.digest), "arm64").manifest.layers[0]
    assert Registry().blob(copy, layer) == Registry().blob(image, layer)
    assert any("mount=" in request for request in front.requests) == mounted
    assert Registry().tags(copy) == []


def test_attachments_are_found_by_tag_or_by_the_referrers_api(front, image):
    client = Registry()
    subject = image.at(client.manifest(image).digest)
    tag = image.tagged(subject.digest.replace(":", "-"))
    for kind in ("text/one", "text/two"):
        attach(client, subject, (kind, "file", kind))
    listing = client.manifest(tag)
    assert [read_attached(client, subject, f"text/{n}") for n in ("one", "two", "three")] == [
        b"text/one",
        b"text/two",
        None,
    ]

    def with_api(request):
        if "/referrers/" in request.path:
            return request.answer(200, listing.raw)
        status, body, headers = (404, b"", {}) if tag.tag in request.path else request.fetch()
        return request.answer(status, body, headers | {"OCI-Subject": subject.digest})

    front.intercept = with_api
    front.requests.clear()
    attach(client, subject, ("text/one", "file", "text/one"))
    assert not any(tag.tag in request for request in front.requests)
    assert read_attached(client, subject, "text/two") == b"text/two"
