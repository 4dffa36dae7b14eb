"""Which files a tree has, and what the lock says of where they came from."""

import http.server
import os
import shutil
import tarfile
import threading
from base64 import b64encode
from functools import partial

import pytest

from builder.index.downloads import cached_file
from builder.resolve.sources.read import MAX_BYTES
from tests.helpers.trees import Tree, pyproject


def members(package):
    with tarfile.open(cached_file(package["sha256"], package["filename"])) as packed:
        return packed.getnames()


def test_the_hash_follows_content_and_execute_bits_alone(tree, locked, tmp_path):
    first = locked(tree.root)
    assert (first["index"], first["tree"]["commit"]) == ("supplied", None)
    copy = shutil.copytree(tree.root, tmp_path / "else where")
    os.utime(copy / "app/__init__.py", (5, 5))
    (copy / "app/__init__.py").chmod(0o600)
    assert locked(copy)["sha256"] == first["sha256"]
    (copy / "app/__init__.py").chmod(0o700)
    tree.write({"app/__init__.py": "#"})
    assert len({first["sha256"], locked(copy)["sha256"], locked(tree.root)["sha256"]}) == 3


@pytest.mark.parametrize("repository", [False, True])
def test_ignored_files_stay_out(tree, locked, repository):
    tree.write({".gitignore": "*.key\n", "app/.gitignore": "/big\n", "é\n.txt": ""})
    (tree.root / "link").symlink_to("app")
    commit = tree.commit() if repository else None
    tree.write({"secret.key": "", "app/big/file": "", "app/__pycache__/a.pyc": ""})
    package = locked(tree.root)
    expected = [".gitignore", "app/.gitignore", "app/__init__.py", "link", "pyproject.toml", "é\n.txt"]
    assert (members(package), package["tree"]["commit"]) == (expected, commit)


@pytest.mark.parametrize("change", ["edited", "added", "staged", "deleted", "hidden"])
def test_a_checkout_with_changes_is_not_its_commit(tree, locked, change):
    commit = tree.commit({"pyproject.toml": pyproject(version=None)}, tag="v1")
    clean = locked(tree.root)
    assert (clean["tree"]["commit"], clean["version"]) == (commit, "1")
    if change == "deleted":
        (tree.root / "app/__init__.py").unlink()
    else:
        tree.write({"app/new.py" if change in ("added", "staged") else "app/__init__.py": "#"})
    if change == "staged":
        tree.git("add", ".")
    if change == "hidden":
        tree.git("update-index", "--assume-unchanged", "app/__init__.py")
    dirty = locked(tree.root)
    assert (dirty["tree"]["commit"], dirty["tree"]["changed_from"]) == (None, commit)
    assert dirty["version"] == f"1+0.g{commit[:9]}.dirty.h{dirty['sha256'][:8]}"


def test_a_project_inside_the_tree_does_not_change_it(tree, project, locked):
    shutil.copytree(project.root / "constraints", tree.root / "constraints")
    project.root, commit = tree.root, tree.commit()
    assert [locked(tree.root)["tree"]["commit"] for _ in range(2)] == [commit, commit]
    assert project.run("lock", "--check", "--source", tree.root).exit_code == 0


def test_a_checkout_is_taken_whole_wherever_its_package_lies(tree, locked, tmp_path):
    files = {"python/pyproject.toml": pyproject(), "rust/lib.rs": "", "pyproject.toml": "[tool.ruff]\n"}
    checkout = Tree(tmp_path / "checkout", files | {"router/pyproject.toml": pyproject("router")})
    checkout.git("init", "-q")
    tree.commit()
    checkout.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", tree.root, "third/party")
    checkout.commit()
    by_root = locked(checkout.root)
    assert by_root == locked(checkout.root / "python") == locked(checkout.root / "python/pyproject.toml")
    assert by_root["tree"]["subdirectory"] == "python"
    assert {"rust/lib.rs", "third/party/app/__init__.py"} <= set(members(by_root))


def test_a_folder_that_a_checkout_does_not_track_stands_alone(tree, locked):
    tree.commit({".gitignore": "vendor\n"})
    tree.write({"vendor/pyproject.toml": pyproject()})
    package = locked(tree.root / "vendor")
    assert (members(package), package["tree"]["commit"]) == (["pyproject.toml"], None)


def test_every_kind_of_ref_gives_its_commit(tree, locked):
    first = tree.commit({"sub/dir/pyproject.toml": pyproject(version="3")}, tag="v1")
    local = locked(tree.root)
    second = tree.commit({"app/new.py": ""})
    tree.git("update-ref", "refs/pull/7/head", first)
    refs = {"@v1": first, "@main": second, f"@{first}": first, f"@{first[:8]}": first, "": second}
    for ref, commit in (refs | {"@refs/pull/7/head": first}).items():
        assert locked(tree.url + ref)["tree"]["commit"] == commit, ref
    assert locked(f"{tree.url}@v1")["sha256"] == local["sha256"]
    assert locked(f"{tree.url}@v1#subdirectory=sub/dir")["version"] == "3"
    third = tree.commit()
    assert locked(f"{tree.url}@main", "--offline")["tree"]["commit"] == second
    assert locked(f"{tree.url}@main")["tree"]["commit"] == third


def test_a_login_is_sent_and_never_kept(tree, project, tmp_path):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {b64encode(b'me:hunter2').decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            return self.end_headers()

        def log_message(self, *_):
            pass

    tree.commit()
    tree.git("update-server-info")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tree.root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/.git"
        wrong = project.run("lock", "--source", f"git+http://me:hunter3@{place}@main")
        right = project.run("render", "--source", f"git+http://me:hunter2@{place}@main")
        lock = project.run("lock", "--json", "--offline", "--source", f"git+http://me:hunter2@{place}@main")
        server.shutdown()
    assert (wrong.exit_code, f'"url": "http://{place}"' in lock.stdout) == (3, True)
    assert "hunter" not in wrong.output + right.output + lock.output
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{root}/absent", "is not a folder"),
        ("", "is not a folder"),
        ("{root}/app/__init__.py", "unpack it"),
        ("{root}/app", "holds no package"),
        ("{root}/two", "several packages: a, b"),
        ("https://me:secret@example.invalid/a.git", "https://example.invalid/*** is neither"),
        ("{url}@absent", "has no branch, tag or commit absent"),
        ("{url}@--upload-pack=x", "is not the name of a branch"),
        ("{url}@main#subdirectory=..", "has no folder .."),
        ("{url}@main#folder=a", "only subdirectory=DIR"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused(tree, project, source, said):
    tree.commit({f"two/{name}/pyproject.toml": pyproject(name) for name in "ab"})
    assert said in project.refusal("--source", source.format(root=tree.root, url=tree.url), status=2)


def test_a_tree_past_the_limit_names_its_largest_file(tree, project):
    with (tree.root / "weights.bin").open("wb") as sparse:
        sparse.truncate(MAX_BYTES)
    assert "weights.bin has 2,048 MiB" in project.refusal("--source", tree.root, status=2)
