"""What git knows of a checkout, and checkouts of remote repositories in the cache."""

import logging
import os
import re
import shutil
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, CompletedProcess, run

from packaging.version import Version

from builder.address import GIT, WEB, Address
from builder.cache import Cache, scratch
from builder.engine.process import failure
from builder.errors import BadInput, CannotRun, NetworkError
from builder.resolve.sources.dockerignore import folders_between
from builder.spec.environment import parsed

log = logging.getLogger(__name__)

_CLONES = Cache("clones", str)
# What Python leaves in a folder, for one that has no .gitignore to say so.
_LITTER = ("--exclude=__pycache__/", "--exclude=*.egg-info/", "--exclude=.venv/")
# A git hook that runs gpubake has these set, and they would point every command at its repository.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


@dataclass(frozen=True)
class Head:
    """The commit that is checked out."""

    commit: str
    dirty: bool
    """Whether the files differ from it."""
    tag: Version | None = None
    """The nearest tag among its ancestors that is a version."""
    distance: int = 0
    """The number of commits since that tag."""


def _run(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> CompletedProcess[bytes]:
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    env = {**inherited, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", **(env or {})}
    try:
        return run(["git", *arguments], cwd=folder, env=env, stdin=DEVNULL, capture_output=True)
    except OSError as error:
        if shutil.which("git"):
            raise BadInput(f"cannot read {folder}: {error.strerror}") from None
        message = f"reading {folder} needs git, which is not on PATH"
        raise CannotRun(message, ways_out=["install git"]) from None


def _git(folder: Path, *arguments: str, env: Mapping[str, str] | None = None, doing: str = "") -> str:
    done = _run(folder, *arguments, env=env)
    if done.returncode:
        raise failure(doing or f"read {folder} with git", os.fsdecode(done.stderr), CannotRun)
    return os.fsdecode(done.stdout)


def _answer(folder: Path, *arguments: str) -> str | None:
    """Returns the command's one line, or None if it fails."""
    done = _run(folder, *arguments)
    return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def commit_of(folder: Path, name: str) -> str | None:
    return _answer(folder, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")


def checkout_of(folder: Path) -> Path | None:
    """Returns the root of the checkout that tracks `folder`, or None if none does."""
    if (folder / ".git").exists():
        _git(folder, "rev-parse", "--git-dir")  # It says why, if it will not read this one.
        return folder
    root = _answer(folder, "rev-parse", "--show-toplevel")
    return Path(root) if root and _answer(folder, "ls-files") else None


def listed_files(root: Path) -> list[str]:
    """Returns the paths of the files and links that are tracked or not ignored, submodules included."""
    others = ("ls-files", "-z", "--others", "--exclude-standard", *_LITTER)
    if (root / ".git").exists():
        listed = _git(root, *others, "--cached")
    else:
        with scratch() as empty:
            _git(empty, "init", "--quiet", "--bare")
            listed = _git(root, f"--git-dir={empty}", "--work-tree=.", *others)
    paths = []
    for name in {each.rstrip("/") for each in listed.split("\0") if each}:
        path = root / name
        if path.is_file() or path.is_symlink():
            paths.append(name)
        elif (path / ".git").exists():
            paths += [f"{name}/{inner}" for inner in listed_files(path)]
        elif path.is_dir() and not any(path.iterdir()):
            log.warning("%s is empty; `git submodule update --init` fills a submodule", path)
    return sorted(paths)


def ignored_paths(folder: Path, project: Path) -> set[Path]:
    """Returns the untracked files and folders under `folder` that git ignores, in a checkout or not.

    A pattern that ignores `folder` as a whole does not count, but the other patterns still do.
    """
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    with scratch() as empty:
        _git(empty, "init", "--quiet", "--bare")
        for tree in ((), (f"--git-dir={empty}", f"--work-tree={project}")):
            if _run(folder, *tree, "check-ignore", "--quiet", "--no-index", str(folder)).returncode == 1:
                break
        else:
            tree = (f"--git-dir={empty}", "--work-tree=.")
            above = (each / ".gitignore" for each in folders_between(project, folder.parent))
            listing += [f"--exclude-from={file}" for file in above if file.is_file()]
        return {folder / name for name in _git(folder, *tree, *listing).split("\0") if name}


def head_of(root: Path, left_out: Sequence[str]) -> Head | None:
    """Returns None before the first commit. Changes under the folders `left_out` do not count."""
    if (commit := commit_of(root, "HEAD")) is None:
        return None
    paths = ["--", ".", *(f":(exclude,literal){each}" for each in left_out)]
    dirty = bool(
        _git(root, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=none", *paths)
        or _git(root, "ls-files", "--others", "--exclude-standard", *_LITTER, *paths)
        # Git does not look at files that are marked skip-worktree or assume-unchanged.
        or re.search(r"(?m)^[Sa-z] ", _git(root, "ls-files", "-v", *paths))
    )
    described = _answer(root, "describe", "--tags", "--long", "--match=v[0-9]*", "--match=[0-9]*.*", commit)
    tag, distance, _ = described.rsplit("-", 2) if described else ("", "0", "")
    return Head(commit, dirty, parsed(tag), int(distance))


@contextmanager
def cloned(address: Address | str, ref: str, *, offline: bool) -> Iterator[tuple[Path, str]]:
    """Yields a checkout of `ref` with submodules, and the commit. Other runs wait for the block to end."""
    if isinstance(address, str):  # A lock or a requirement names it, so it holds no token.
        address = Address.parse(address, "a repository's URL", GIT)
        address.public = True
    if ref.startswith(("-", "+")) or re.search(r"[\s:*]", ref):
        raise BadInput(f"{ref!r} is not the name of a branch, a tag or a commit")
    url = str(address)
    folder, env = _CLONES.path(url), _clone_settings(address, offline)
    with _CLONES.lock(url, url):
        if not (folder / ".git").is_dir() or _answer(folder, "config", "remote.origin.url") != url:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            _git(folder, "init", "--quiet")
            _git(folder, "remote", "add", "origin", url)
        os.utime(folder)  # The cache evicts by this date.
        (folder / ".git/index.lock").unlink(missing_ok=True)  # Only a killed run leaves one.
        commit = _fetched(folder, url, ref, env, offline)
        doing = f"check out {ref} of {url}"
        _git(folder, "checkout", "--quiet", "--force", "--detach", commit, env=env, doing=doing)
        _git(folder, "clean", "-ffdxq", doing=doing)
        if (folder / ".gitmodules").is_file():
            _git(folder, "submodule", "update", "--init", "--recursive", "--force", env=env, doing=doing)
        yield folder.resolve(), commit


def _clone_settings(address: Address, offline: bool) -> dict[str, str]:
    """Returns git's settings as variables, so that a login reaches neither the disk nor an argument."""
    settings = {"core.autocrlf": "false", "gc.auto": "0", "maintenance.auto": "false"}
    if address.query or (address.has_credentials and address.scheme not in WEB):
        ways_out = ["use https://USER:TOKEN@HOST/PATH", "leave them to git's credential helper or to ssh"]
        raise BadInput(f"git cannot be given these credentials for {address}", ways_out=ways_out)
    if address.has_credentials and address.login:
        login = b64encode(b":".join(address.login)).decode()
        settings[f"http.{address}.extraHeader"] = f"Authorization: Basic {login}"
        settings["http.followRedirects"] = "false"  # Git would send that header on to the other host.
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    env = {"GIT_CONFIG_COUNT": str(first + len(settings))} | ({"GIT_ALLOW_PROTOCOL": ""} if offline else {})
    for number, (key, value) in enumerate(settings.items(), first):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return env


def _fetched(folder: Path, url: str, ref: str, env: Mapping[str, str], offline: bool) -> str:
    """Returns the commit that `ref` names now or, offline, when it was last fetched."""
    kept = f"refs/gpubake/{ref.encode().hex()[:200]}"

    def fetch(*refspecs: str) -> CompletedProcess[bytes]:
        options = ("--quiet", "--force", "--tags", "--no-recurse-submodules")
        return _run(folder, "fetch", *options, "origin", *refspecs, env=env)

    is_commit = re.fullmatch("[0-9a-f]{40}", ref)
    if (offline or is_commit) and (commit := commit_of(folder, ref if is_commit else kept)):
        return commit
    if offline:
        raise NetworkError(f"{ref} of {url} is not in the cache", ways_out=["drop --offline"])
    log.info("Fetching %s of %s", ref, url)
    if fetch(f"{ref}:{kept}").returncode == 0 and (commit := commit_of(folder, kept)):
        return commit
    # A server does not look up a shortened hash, and may refuse a whole one.
    if (done := fetch("refs/heads/*:refs/remotes/origin/*")).returncode:
        raise failure(f"fetch {url}", os.fsdecode(done.stderr), NetworkError)
    if not (re.fullmatch("[0-9a-fA-F]{4,64}", ref) and (commit := commit_of(folder, ref))):
        raise BadInput(f"{url} has no branch, tag or commit {ref}")
    _git(folder, "update-ref", kept, commit)
    return commit
