"""Where the start-up hook puts the caches, and who may write to them."""

import os

import pytest

from builder.dockerfile import cache_hook


@pytest.fixture
def mount(tmp_path, monkeypatch):
    mount = tmp_path / "root/.cache"
    env = {"KERNELS": f"{mount}/kernels", "MODELS": f"{mount}/models"}
    env |= {"HOME": f"{tmp_path}/home", "TMPDIR": f"{tmp_path}/tmp", "XDG_CACHE_HOME": ""}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cache_hook, "_TEMPORARY", (f"{tmp_path}/other",))
    umask = os.umask(0o022)
    yield mount
    os.umask(umask)


def prepare(mount):
    cache_hook.prepare(str(mount), disposable="KERNELS", precious="MODELS", share=True, baked="/absent")
    return os.environ["KERNELS"], os.environ["MODELS"]


def block(*folders):
    """Not even root can make a folder below a file."""
    for folder in folders:
        folder.touch()


@pytest.mark.parametrize(
    ("mode", "made"), [(None, 0o755), (0o700, 0o755), (0o755, 0o755), (0o2770, 0o2770), (0o1777, 0o777)]
)
def test_only_those_who_may_write_to_the_mount_may_write_to_a_cache(mount, mode, made):
    if mode:
        mount.mkdir(parents=True)
        mount.chmod(mode)
    assert prepare(mount) == (f"{mount}/kernels", f"{mount}/models")
    (mount / "kernels/built").mkdir()
    assert {path.stat().st_mode & 0o7777 for path in mount.rglob("*")} == {made}


def test_a_folder_that_the_user_mounted_keeps_its_permissions(mount):
    (mount / "kernels").mkdir(parents=True, mode=0o750)
    mount.chmod(0o1777)
    prepare(mount)
    assert ((mount / "kernels").stat().st_mode & 0o777, os.listxattr(mount / "kernels")) == (0o750, [])


def test_an_unwritable_mount_gives_way_to_the_users_own_cache(mount, tmp_path, monkeypatch):
    block(mount.parent)
    assert prepare(mount) == (f"{tmp_path}/home/.cache/kernels", f"{tmp_path}/home/.cache/models")
    monkeypatch.setenv("KERNELS", f"{mount}/kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}/scratch")
    assert prepare(mount)[0] == f"{tmp_path}/scratch/kernels"


def test_with_no_home_either_the_caches_are_temporary_and_private(mount, tmp_path):
    block(mount.parent, tmp_path / "home")
    own = tmp_path / f"tmp/gpubake-{os.geteuid()}"
    assert prepare(mount) == (f"{own}/kernels", f"{own}/models")
    assert own.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["open", "link"])
def test_a_temporary_folder_that_others_could_fill_is_passed_over(mount, tmp_path, kind):
    block(mount.parent, tmp_path / "home")
    taken = tmp_path / f"tmp/gpubake-{os.geteuid()}"
    taken.parent.mkdir()
    if kind == "link":
        taken.symlink_to(tmp_path)
    else:
        taken.mkdir()
        taken.chmod(0o777)
    assert prepare(mount)[0] == f"{tmp_path}/other/{taken.name}/kernels"
