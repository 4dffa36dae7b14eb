"""How apt reaches a mirror, on this machine and in a build."""

import shutil
import subprocess
import urllib.request

import pytest

from builder import http
from builder.build.options import BuildOptions
from builder.cache import store
from builder.errors import BadInput, EngineError, NetworkError
from builder.host import apt_settings
from builder.host.apt import open_repository
from builder.host.apt_settings import apt_access, suite_of
from builder.host.bootstrap import public_sources
from tests.helpers.stack_probe import python

PASSWORD = "s3cret#/?[@:% \"'%41"
ENCODED = "s3cret%23%2F%3F%5B%40%3A%25%20%22%27%2541"


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in (
        "http_proxy",
        "https_proxy",
        "all_proxy",
        "no_proxy",
        "gpubake_apt_mirror",
        "gpubake_apt_security_mirror",
    ):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def secrets_for(suite, arch="amd64", reaches=True):
    with apt_access(suite, arch, reaches_loopback=lambda: reaches) as access:
        return {name: data.decode() for name, data in access.secrets.items()}


@pytest.mark.parametrize(("variable", "header"), [("GPUBAKE_APT_MIRROR", ""), ("HTTP_PROXY", "Proxy-")])
def test_apt_sends_an_awkward_password_whole_and_never_shows_it(
    index, tmp_path, monkeypatch, variable, header
):
    sent = set()
    index.intercept = lambda request: sent.add(request.headers[f"{header}Authorization"])
    host = index.url.split("/")[2]
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"http://{host}/debian")
    monkeypatch.setenv(variable, f"http://me:{ENCODED}@{host}/")
    with pytest.raises(NetworkError, match="Release") as caught, open_repository(["bookworm"], "amd64"):
        pass
    assert sent == {http.basic(b"me", PASSWORD.encode())}
    assert "s3cret" not in str(caught.value)


def test_a_host_that_is_not_debian_leaves_a_base_its_own_sources(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", "near.invalid")
    secrets = secrets_for("bookworm", reaches=False)
    assert "apt-sources" not in secrets and "BEGIN CERTIFICATE" in secrets["apt-ca"]
    assert 'https::proxy "http://proxy.invalid:3128";' in secrets["apt-config"]
    assert 'https::proxy::near.invalid "DIRECT";' in secrets["apt-config"]


def test_an_ubuntu_base_never_gets_debians_mirror(monkeypatch):
    suite = suite_of("nvidia/cuda:13.0.1-devel-ubuntu24.04", {})
    assert suite == suite_of("mine:1", {"system": "ubuntu", "suite": "noble"}) == "noble"
    assert suite_of("mine:bookworm", {"system": "rocky", "suite": ""}) is None
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", "http://mirror.invalid/debian")
    monkeypatch.setenv("GPUBAKE_UBUNTU_PORTS_MIRROR", "http://mirror.invalid/ports/")
    assert "apt-sources" not in secrets_for(suite)
    assert "deb http://mirror.invalid/ports noble-updates main " in secrets_for(suite, "arm64")["apt-sources"]
    failed = EngineError("cannot build", details=["E: Failed to fetch"])
    with (
        pytest.raises(NetworkError, match="set GPUBAKE_UBUNTU_MIRROR to a mirror of noble"),
        apt_access(suite, "amd64", reaches_loopback=lambda: True),
    ):
        raise failed


def test_a_folder_is_served_on_loopback_or_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "a b/dists").mkdir(parents=True)
    (tmp_path / "a b/dists/InRelease").write_text("signed")
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"file:{tmp_path}/a%20b")
    with pytest.raises(BadInput, match=r"(?s)a b-security has no folder.*GPUBAKE_APT_SECURITY_MIRROR"):
        secrets_for("bookworm")
    (tmp_path / "a b-security/dists").mkdir(parents=True)
    with apt_access("bookworm", "amd64", reaches_loopback=lambda: True) as access:
        url = access.secrets["apt-sources"].decode().split()[1]
        assert access.on_loopback and urllib.request.urlopen(f"{url}/dists/InRelease").read() == b"signed"
    with pytest.raises(BadInput, match="GPUBAKE_APT_MIRROR=none"):
        secrets_for("bookworm", reaches=False)
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", "none")
    assert "apt-sources" not in secrets_for("bookworm", reaches=False)


def test_the_hosts_mirror_is_found_in_a_list_of_mirrors_and_not_at_a_vendor(tmp_path, monkeypatch, request):
    (tmp_path / "debian.list").write_text("# nearest first\nhttp://mirror.invalid/os\tpriority:1\n")
    lines = [
        "deb http://vendor.invalid/deb stable main",
        f"deb mirror+file://{tmp_path}/debian.list trixie main",
        "deb http://security.invalid/fixes trixie-security main",
    ]
    (tmp_path / "sources.list").write_text("\n".join(lines))
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc "{tmp_path}";\nAcquire::HTTP::proxy "http://proxy.invalid";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(apt_settings, "host_suite", lambda: "trixie")
    apt_settings.configured_sources.cache_clear()
    request.addfinalizer(apt_settings.configured_sources.cache_clear)
    secrets = secrets_for("bookworm")
    assert secrets["apt-sources"].splitlines() == [
        "deb http://mirror.invalid/os bookworm main",
        "deb http://mirror.invalid/os bookworm-updates main",
        "deb http://security.invalid/fixes bookworm-security main",
    ]
    assert 'acquire::http::proxy "http://proxy.invalid";' in secrets["apt-config"]


@pytest.mark.parametrize(
    ("mirror", "security", "expected"),
    [
        ("http://mirror.invalid/debian/", "", "http://mirror.invalid/debian-security"),
        ("http://mirror.invalid", "", "http://mirror.invalid/debian-security"),
        ("http://mirror.invalid/debian", "http://other.invalid/fixes", "http://other.invalid/fixes"),
    ],
)
def test_a_named_mirror_gives_the_suites_of_debians_image(monkeypatch, mirror, security, expected):
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", mirror)
    monkeypatch.setenv("GPUBAKE_APT_SECURITY_MIRROR", security)
    lines = [line.split()[1:3] for line in secrets_for("bookworm")["apt-sources"].splitlines()]
    main = mirror.rstrip("/")
    assert lines == [[main, "bookworm"], [main, "bookworm-updates"], [expected, "bookworm-security"]]


def test_stand_ins_are_fetched_from_the_suites_of_debians_image(index, tmp_path, monkeypatch):
    asked = set()
    index.intercept = lambda request: asked.add(request.path)
    monkeypatch.setenv("GPUBAKE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"http://{index.url.split('/')[2]}/debian")
    with pytest.raises(NetworkError), open_repository(["bookworm"], "amd64"):
        pass
    assert {path for path in asked if path.endswith("/InRelease")} == {
        "/debian/dists/bookworm/InRelease",
        "/debian/dists/bookworm-updates/InRelease",
        "/debian-security/dists/bookworm-security/InRelease",
    }


@pytest.mark.slow
@pytest.mark.engine
def test_headers_install_on_an_updated_base_from_a_named_mirror(stack, engine, monkeypatch):
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", apt_settings.debian_mirror().reveal())
    stack.set("bases.toml", "bases", "debian12", "bootstrap", "bookworm")
    stack.set("image.toml", "image", "packages", ["libc6-dev", "perl", "libssl-dev"])
    packages = stack.build(engine, engine.arch, BuildOptions(fresh_system=True)).system.packages
    assert packages["libc6-dev"] == packages["libc6"] and packages["perl"] == packages["perl-base"]


def test_a_stand_ins_sources_come_from_apts_package(tmp_path):
    files = {
        "DEBIAN/control": "Package: apt\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n",
        "usr/share/doc/apt/examples/sources.list": "deb http://public.invalid/debian old main contrib\n",
    }
    for name, text in files.items():
        (tmp_path / "tree" / name).parent.mkdir(mode=0o755, parents=True)
        (tmp_path / "tree" / name).write_text(text)
    subprocess.run(["dpkg-deb", "--build", tmp_path / "tree", deb := tmp_path / "apt_1_all.deb"], check=True)
    assert public_sources([deb], "new").splitlines()[::2] == [
        "deb http://public.invalid/debian new main",
        "deb http://public.invalid/debian-security new-security main",
    ]


@pytest.mark.slow
@pytest.mark.engine
def test_a_build_installs_from_a_mirror_in_a_folder(stack, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBAKE_APT_SECURITY_MIRROR", "none")
    dists = tmp_path / "mirror/dists/bookworm"
    (dists / f"main/binary-{engine.arch}").mkdir(parents=True)
    with open_repository(["bookworm"], engine.arch) as archive:
        (deb,) = archive.download(["hello"], tmp_path)
        lists = store() / f"apt/bookworm-{engine.arch}/lists"
        shutil.copy(next(lists.glob("*InRelease")), dists / "InRelease")
        packages = subprocess.check_output(
            ["/usr/lib/apt/apt-helper", "cat-file", next(lists.glob("*Packages*"))]
        )
    (dists / f"main/binary-{engine.arch}/Packages").write_bytes(packages)
    (pool := tmp_path / "mirror/pool/main/h/hello").mkdir(parents=True)
    deb.rename(pool / deb.name)
    monkeypatch.setenv("GPUBAKE_APT_MIRROR", f"file:{tmp_path}/mirror")
    stack.set("bases.toml", "bases", "debian12", "bootstrap", "bookworm")
    stack.set("image.toml", "image", "packages", ["hello"])
    built = stack.build(engine, engine.arch, BuildOptions(fresh_system=True))
    assert "hello" in built.system.packages
    search = "import os; os.system('grep -rho 127.0.0.1:[0-9][0-9]* /etc /var; find /var -name 127.0.0.1*')"
    # The image's description names its base, whose registry is on loopback too.
    assert set(python(engine, built.digest, search).split()) == {stack.base.partition("/")[0]}
