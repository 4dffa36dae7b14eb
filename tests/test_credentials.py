"""However a password is spelled and wherever it is set, nothing that gpubake prints or writes holds it."""

import json
import logging
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from builder import http
from builder.build.secrets import index_secrets
from builder.host import doctor
from builder.index.indexes import Indexes
from builder.inventory.harmless import shareable
from builder.spec.lock import read_lock
from builder.spec.project import Project
from tests.helpers.cli import gpubake
from tests.helpers.index import LocalIndex
from tests.helpers.stack_probe import blobs

MARK = "q7zk"
MARKS = st.lists(st.sampled_from([*"#/?[]@:% '\"\\$é", "12"]), min_size=1, max_size=4)
PASSWORDS = MARKS.flatmap(lambda marks: st.permutations([*marks, f"{MARK}-a", f"{MARK}-b"])).map("".join)
SPELLINGS = st.sampled_from(
    [
        "http://me:{typed}@{host}/simple/",
        "http://me:{encoded}@{host}/simple/",
        "http://{encoded}@{host}/simple/",
        "http://{host}/simple/?token={encoded}",
        "me:{typed}@{host}/simple/",
        "http:/me:{typed}@{host}/simple/",
        "ftp://me:{typed}@{host}/simple/",
        "http://me:{typed}@{host}x/simple/",
    ]
)
QUICK = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def spelled(spelling, password, index):
    return spelling.format(typed=password, encoded=quote(password, safe=""), host=index.url.split("/")[2])


def holders(folder, *except_for):
    files = (path for path in folder.rglob("*") if path.is_file() and path not in except_for)
    return [path for path in files if MARK.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "place", ["GPUBAKE_INDEX_PYPI", "PIP_PROXY", "http_proxy", "pip.conf", "constraints"]
)
@QUICK
@given(spelling=SPELLINGS, password=PASSWORDS, status=st.sampled_from([None, None, 401, 503]))
@example(spelling="me:{typed}@{host}/simple/", password=f'"{MARK}', status=None)
def test_no_setting_of_an_index_shows(project, index, tmp_path, caplog, place, spelling, password, status):
    caplog.set_level(logging.DEBUG)
    index.add("app", "1")
    index.intercept = lambda request: status and request.answer(status)
    url, source = spelled(spelling, password, index), None
    with pytest.MonkeyPatch.context() as patch:
        if place == "pip.conf":
            (source := tmp_path / place).write_text(f"[global]\nindex-url = {url}\n")
            patch.setenv("PIP_CONFIG_FILE", str(source))
            patch.delenv("GPUBAKE_INDEX_PYPI")
            patch.delenv("PIP_INDEX_URL", raising=False)
        elif place == "constraints":
            source = project.write("more.toml", f'[indexes.ours]\nurl = "{url}"\npackages = "app"\n')
        else:
            patch.setenv(place, url)
        runs = [project.run("lock", "--upgrade", "--json")]
        runs += [project.run("export"), project.run("render")] if runs[0].exit_code == 0 else []
    assert MARK not in "".join([*(run.output for run in runs), caplog.text])
    assert holders(tmp_path, source) == []


@pytest.mark.parametrize("password", ["q7zk#t", "q7zk/t", "q7zk?t", "[q7zk", "q7zk@t", "q7:zk%", "q7zk é"])
def test_a_password_works_as_it_is_typed(project, index, monkeypatch, password):
    index.add("app", "1")
    index.credentials = f"me:{password}"
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", index.url.replace("//", f"//{index.credentials}@"))
    assert project.versions() == {"app": "1"}


def test_a_token_in_the_query_works_and_stays_with_its_server(project, index, tmp_path, monkeypatch):
    seen = []
    name = index.add("app", "1").name
    index.details[name] = {"url": f"/files/{name}?token={MARK}"}
    (tmp_path / "netrc").write_text("default login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with LocalIndex(index.folder) as storage:
        storage.intercept = lambda request: seen.append((request.path, request.headers["Authorization"]))

        def intercept(request):
            if not request.path.endswith(f"?token={MARK}"):
                return request.answer(403)
            moved = {"Location": storage.url.replace("simple/", f"files/{name}")}
            return "/files/" in request.path and request.answer(302, b"", moved)

        index.intercept = intercept
        url = index.url.replace("//", "//me:pw@") + f"?token={MARK}"
        project.declare(more=f'[indexes.ours]\nurl = "{url}"\npackages = "app"\n')
        exported = project.run("export")
    assert exported.exit_code == 0 and MARK not in exported.output
    assert set(seen) == {(f"/files/{name}", None)}
    assert holders(tmp_path, project.root / "constraints/stack.toml") == []


@pytest.mark.parametrize("place", ["GPUBAKE_INDEX_PYPI", "constraints"])
@pytest.mark.parametrize(("token", "as_json"), [(MARK, True), (f"{MARK} é", False)])
def test_a_token_in_the_path_works_and_never_shows(
    project, index, tmp_path, monkeypatch, caplog, place, token, as_json
):
    caplog.set_level(logging.DEBUG)
    index.json, prefix, source = as_json, f"/{quote(token)}", None
    for name in (index.add("app", "1").name, index.add("uv", "1").name):
        index.details[name] = {"url": f"{prefix}/files/{name}"}

    def intercept(request):
        allowed, request.path = request.path.startswith(prefix), request.path.removeprefix(prefix)
        return not allowed and request.answer(403)

    index.intercept = intercept
    url = index.url.replace("/simple/", f"/{token}/simple/")
    if place == "constraints":
        source = project.write("more.toml", f'[indexes.ours]\nurl = "{url}"\npackages = "*"\n')
    else:
        monkeypatch.setenv(place, url)
    (ticket := tmp_path / "freeze.txt").write_text("app==1\n")
    runs = [project.run("lock", "--json"), project.run("render"), project.run("export")]
    runs.append(project.run("reproduce", ticket, "--no-build", "--output", tmp_path / "found"))
    assert [run.exit_code for run in runs] == [0] * 4
    assert source or MARK not in repr(doctor._index(Project(project.root).spec))
    assert "/***/files/app-1" in runs[2].stdout and "#public" in runs[2].stderr
    index.intercept = lambda request: request.answer(503)
    runs.append(project.run("lock", "--upgrade"))
    assert MARK not in "".join([*(run.output for run in runs), caplog.text])
    assert holders(tmp_path, source) == []


@pytest.mark.parametrize("start", ["example.com", "127.0.0.1:1", "http:/127.0.0.1:1", "ftp://127.0.0.1:1"])
def test_a_mistyped_address_does_not_show_its_path(project, monkeypatch, start):
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", f"{start}/{MARK}/simple")
    assert MARK not in project.refusal(status=2)


def test_a_path_that_is_marked_public_is_written_whole_and_a_hidden_one_is_asked_for(project, index):
    name = index.add("app", "1").name
    index.add("uv", "1")
    index.details[name] = {"url": f"/acme/files/{name}"}
    index.intercept = lambda request: setattr(request, "path", request.path.removeprefix("/acme"))
    url = index.url.replace("/simple/", "/acme/simple/")
    project.declare(more=f'[indexes.ours]\nurl = "{url}#public"\npackages = "app"\n')
    assert f"/acme/files/{name}" in project.run("export").stdout
    assert url in project.run("render", "--stdout").stdout
    project.declare(more=f'[indexes.ours]\nurl = "{url.replace("acme", "***")}"\npackages = "app"\n')
    assert "put the whole URL in GPUBAKE_INDEX_OURS" in project.refusal(status=2)


@QUICK
@given(spelling=SPELLINGS.filter(lambda each: "://" in each), password=PASSWORDS)
@example(spelling="http://{host}/?token={encoded}", password=MARK)
def test_no_git_url_requirement_or_pasted_address_shows(project, index, spelling, password):
    index.add("app", "1")
    url = spelled(spelling, password, index)
    lines = ["app==1", f"lib @ {url}lib-1-py3-none-any.whl", f"-e git+{url}a.git@{'0' * 40}#egg=tool"]
    runs = [gpubake("-C", project.root, "diagnose", "--json", "-", input="\n".join(lines))]
    assert "app" in json.dumps(json.loads(runs[0].stdout))
    runs.append(project.run("lock", "--require", f"lib @ {url}"))
    project.rule("git", f'build = {{ package = "app==1", git = "{url}", commit = "{"0" * 40}" }}')
    runs.append(project.run("lock", "--json"))
    (project.root / "constraints/git.toml").unlink()
    assert MARK not in "".join([*(run.output for run in runs), shareable("TORCH_INDEX", url)])


@QUICK
@given(spelling=SPELLINGS, password=PASSWORDS, status=st.sampled_from([401, 404, 503]))
@example(spelling="http://me:{typed}@{host}/simple/", password=f"{MARK}#/", status=401)
def test_no_source_url_shows(project, index, tmp_path, caplog, spelling, password, status):
    caplog.set_level(logging.DEBUG)
    index.add("app", "1")
    index.intercept = lambda request: ".git" in request.path and request.answer(status)
    url = spelled(spelling, password, index).replace("/simple/", "/app.git")
    with watching_arguments() as arguments:
        run = project.run("lock", "--json", "--source", f"git+{url}@main")
    assert run.exit_code in (2, 3)
    assert MARK not in run.output + caplog.text
    assert not any(MARK.encode() in each for each in arguments)
    assert holders(tmp_path) == []


def test_a_reproduction_uses_the_password_in_constraints_and_keeps_no_copy(project, index, tmp_path):
    index.add("app", "1")
    index.add("uv", "1")
    index.credentials = f"me:{MARK}#t"
    url = index.url.replace("//", f"//{index.credentials}@")
    project.declare(more=f'[indexes.ours]\nurl = "{url}"\npackages = "*"\n')
    (ticket := tmp_path / "freeze.txt").write_text("app==1\n")
    run = project.run("reproduce", ticket, "--no-build", "--output", tmp_path / "found", "--json")
    assert [each["index"] for each in json.loads(run.stdout)["packages"]] == ["ours"]
    assert "GPUBAKE_INDEX_OURS" in run.stderr and MARK not in run.output
    assert holders(tmp_path, project.root / "constraints/stack.toml") == []


def test_installers_get_encoded_addresses_and_are_told_to_trust_plain_http(project, index, monkeypatch):
    index.add("app", "1")
    project.lock()
    lock = read_lock(next(project.root.glob("constraints/locks/*.toml")))
    monkeypatch.setenv("GPUBAKE_INDEX_PYPI", "http://me:a#b@mirror.invalid/simple")
    monkeypatch.setenv("http_proxy", "me:c/d@proxy.invalid:3128")
    monkeypatch.delenv("PIP_TRUSTED_HOST", raising=False)
    script = index_secrets(Indexes(Project(project.root).spec, lock.target), lock)["mirrors"]
    show = b'\necho "$PIP_INDEX_URL $PIP_TRUSTED_HOST $HTTP_PROXY"'
    assert subprocess.check_output(["sh"], input=script + show).split() == [
        b"http://me:a%23b@mirror.invalid/simple",
        b"mirror.invalid",
        b"http://me:c%2Fd@proxy.invalid:3128",
    ]


@contextmanager
def watching_arguments():
    """Yields the set of command lines that processes on this machine have meanwhile."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.02):
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                with suppress(OSError):
                    seen.add(path.read_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    ("via", "installer"), [("wheels", b"--library-path"), ("dockerfile", b"--python-platform")]
)
def test_a_build_keeps_no_credential_and_no_mirrors_address(
    stack, engine, tmp_path, monkeypatch, caplog, via, installer
):
    """Wheels come through a proxy and from an index with a token. Then apt fails at a mirror with a login."""
    caplog.set_level(logging.DEBUG)
    password = f"{MARK}#/?[:% '$x"
    login, logins = http.basic(b"me", password.encode()), set()
    stack.index.credentials = f"me:{password}"
    with LocalIndex(tmp_path / "extra") as extra, LocalIndex(tmp_path / "mirror") as mirror:
        extra.add("tied", "1.0")
        extra.intercept = lambda request: f"token={MARK}" not in request.path and request.answer(403)
        mirror.intercept = lambda request: logins.add(request.headers["Authorization"])
        stack.index.intercept = lambda request: logins.add(request.headers["Proxy-Authorization"])
        with_login = stack.index.url.replace("//", f"//me:{password}@")
        monkeypatch.setenv("GPUBAKE_INDEX_PYPI", with_login)
        monkeypatch.setenv("http_proxy", with_login.removesuffix("simple/"))  # It answers for itself.
        monkeypatch.setenv("no_proxy", ",".join(each.url.split("/")[2] for each in (extra, mirror)))
        monkeypatch.setenv("GPUBAKE_INDEX_EXTRA", f"{extra.url}?token={MARK}")
        stack.write("more.toml", 'indexes.extra = { url = "wheels", packages = "tied" }')
        stack.require("tied")
        with watching_arguments() as arguments:
            built = stack.run("image", "--arch", engine.arch, "--via", via, "--no-cache", "--json")
            assert built.exit_code == 0, built.stderr
            assert logins == {login}

            logins.clear()
            monkeypatch.setenv("GPUBAKE_APT_MIRROR", mirror.url.replace("//", f"//me:{password}@"))
            stack.set("bases.toml", "bases", "debian12", "bootstrap", "bookworm")
            stack.set("image.toml", "image", "packages", ["absent"])
            failed = stack.run("image", "--arch", engine.arch)
        assert failed.exit_code == 3 and "set GPUBAKE_APT_MIRROR" in failed.stderr
        assert login in logins and mirror.requests
    assert any(installer in each for each in arguments)
    for data in (*arguments, (built.output + failed.output + caplog.text).encode()):
        assert MARK.encode() not in data
    hosts = [each.url.split("/")[2].encode() for each in (stack.index, extra)]
    for data in blobs(engine, json.loads(built.stdout)["digest"]):
        assert not any(each in data for each in (f"{MARK}#".encode(), f"{MARK}%".encode(), b"=q7zk", *hosts))
    assert holders(stack.folder) == []


@pytest.mark.slow
@pytest.mark.engine
def test_a_build_uses_a_token_in_the_path_and_does_not_show_it(stack, engine, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with LocalIndex(tmp_path / "extra") as extra:
        name = extra.add("tied", "1.0", files={"tied.py": f"# {tmp_path}"}).name  # No cache has this wheel.
        extra.details[name] = {"url": f"/{MARK}/files/{name}"}
        refused = ["nothing"]

        def intercept(request):
            allowed = request.path.startswith(f"/{MARK}/") and not any(x in request.path for x in refused)
            request.path = request.path.removeprefix(f"/{MARK}")
            return not allowed and request.answer(403)

        extra.intercept = intercept
        url = extra.url.replace("/simple/", f"/{MARK}/simple/")
        stack.write("more.toml", f'indexes.extra = {{ url = "{url}", packages = "tied" }}')
        stack.require("tied")
        assert stack.run("lock", "--arch", engine.arch).exit_code == 0
        refused.append("/files/")
        failed = stack.run("image", "--arch", engine.arch)
        refused.pop()
        built = stack.run("image", "--arch", engine.arch, "--json")
    assert (failed.exit_code, built.exit_code) == (3, 0), failed.stderr + built.stderr
    assert MARK not in failed.output + built.output + caplog.text
    assert not any(f"/{MARK}/".encode() in data for data in blobs(engine, json.loads(built.stdout)["digest"]))
    assert [path.name for path in holders(stack.folder)] == ["more.toml"]
