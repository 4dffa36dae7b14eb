"""Docker Hub's mirrors, and asking for a digest alone. A front for a local registry plays Docker Hub."""

import pytest

from builder.errors import NetworkError
from builder.registry import transport
from builder.registry.client import NotFound, Registry
from builder.registry.reference import Reference
from tests.helpers.cli import gpubake
from tests.helpers.registries import Front, log_in, put_image

APP = Reference.parse("app:1")


@pytest.fixture
def hub(registry, front, monkeypatch):
    put_image(f"{registry.host}/library/app:1")
    with Front(registry.host) as served:
        monkeypatch.setattr(transport, "HUB_URL", f"http://{served.host}")
        yield served


@pytest.mark.parametrize("path", ["/", "/hub/", "/hub/v2"])
def test_an_image_is_read_from_the_mirror_alone(hub, front, path):
    def under_its_path(request):
        assert request.path.startswith(f"{path.removesuffix('v2')}v2/library/app/")
        request.path = request.path.removeprefix("/hub")

    front.intercept = under_its_path
    image = Registry(mirrors=[f"http://{front.host}{path}"]).image(APP, "arm64")
    assert (image.arch, image.reference.name, hub.requests) == ("arm64", "app", [])


@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_docker_hub_is_asked_for_what_the_mirror_does_not_give(hub, front, tmp_path, status):
    log_in(tmp_path / "docker", "https://index.docker.io/v1/", "me", "for Docker Hub alone")
    sent = set()

    def refuse(request):
        sent.add(request.headers["Authorization"])
        return request.answer(status, b'{"errors": [{"code": "X"}]}', {"WWW-Authenticate": "Basic"})

    front.intercept = refuse
    assert Registry(mirrors=[f"http://{front.host}"]).image(APP, "amd64").arch == "amd64"
    assert hub.requests and sent == {None}


def test_another_registrys_image_is_not_looked_for_at_the_mirror(registry, hub, front):
    assert Registry(mirrors=[f"http://{front.host}"]).find(Reference.parse(f"{registry.host}/library/app:1"))
    assert front.requests == []


def test_a_digest_takes_one_head(front, image):
    digest = Registry().digest(image)
    assert [request.split()[0] for request in front.requests] == ["HEAD"]
    assert digest == Registry().manifest(image).digest
    with pytest.raises(NotFound):
        Registry().digest(image.tagged("absent"))


@pytest.mark.parametrize(
    ("status", "stated"), [(405, None), (403, None), (404, None), (200, None), (200, "sha256:12")]
)
def test_a_head_that_gives_no_digest_is_left_to_a_get(front, image, status, stated):
    expected, headers = Registry().manifest(image).digest, {"Docker-Content-Digest": stated}
    front.intercept = lambda request: request.command == "HEAD" and request.answer(status, headers=headers)
    assert Registry().digest(image) == expected


def test_a_load_balancers_404_is_not_an_absent_digest(front, image):
    front.intercept = lambda request: request.answer(404)
    with pytest.raises(NetworkError, match="has no registry API"):
        Registry().find_digest(image)


def test_pinning_pulls_no_manifest_and_checking_pulls_one(front, image, tmp_path):
    (file := tmp_path / "compose.yaml").write_text(f"services:\n  app:\n    image: {image}\n")
    assert gpubake("pin", str(file)).exit_code == 0 and "@sha256:" in file.read_text()
    assert not [request for request in front.requests if request.startswith("GET")]
    assert gpubake("pin", "--check", str(file)).exit_code == 0
    assert len([request for request in front.requests if request.startswith("GET")]) == 1
