import dataclasses

import pytest

from tests.helpers.live import only
from tests.helpers.stack import SITE

pytestmark = pytest.mark.engine


@pytest.mark.slow
def test_a_mount_that_only_root_can_reach(sample):
    finding = only(sample.changed("RUN chmod 700 /root").check("user", "caches"))
    assert finding.check == "user"
    assert "cannot be written as an unknown UID" in finding.message
    assert "chmod o+x" in finding.fix


@pytest.mark.slow
def test_an_import_that_needs_a_passwd_entry(sample):
    asks = sample.changed(files={"mooncake/engine.py": "import getpass; getpass.getuser()"})
    assert asks.check("user") == []  # The shipped constraints give every UID a name.
    asks = asks.changed('ENV LNAME=""')
    finding = only(asks.check("user", "imports"))
    assert (finding.check, finding.files) == ("user", (f"{SITE}/mooncake/engine.py",))
    assert "set USER" in finding.fix
    assert asks.changed("ENV USER=anyone").check("user") == []


def test_an_import_that_writes_to_the_root(sample):
    writes = sample.changed(files={"mooncake/engine.py": "open('/var/tmp/lock', 'w')"})
    finding = only(writes.check("user"))
    assert "Read-only file system" in finding.message
    assert finding.packages == ("mooncake-transfer-engine-cuda13",)


@pytest.mark.slow
def test_what_fails_for_everyone_is_left_to_imports(sample):
    broken = sample.changed(files={"mooncake/engine.py": "import absent"})
    finding = only(broken.check("user", "imports"))
    assert (finding.check, finding.fix) == ("imports", "install the package that has the module absent")


@pytest.mark.slow
def test_a_module_of_a_package_that_has_failed_is_not_reported_again(sample):
    once = "import sys\nfirst, sys.again = not hasattr(sys, 'again'), True\n"
    body = (
        once + "try: open('/var/tmp/lock', 'w')\nexcept OSError: raise OSError('first' if first else 'echo')"
    )
    broken = sample.changed(files={"sglang/__init__.py": body, "sglang/server.py": ""})
    finding = only(broken.check("user", smoke={"deep_imports": {"sglang": ("sglang.server",)}}))
    assert finding.message.endswith("OSError: first")


@pytest.mark.slow
def test_a_cache_that_only_root_can_use_fails_where_the_constraints_promise_otherwise(sample):
    unshared, spec = sample.changed(f"RUN rm {SITE}/gpubake_caches.pth"), sample.stack.project.spec
    assert "cannot be written as an unknown UID" in only(unshared.check("user")).message
    older = dataclasses.replace(spec, image=spec.image.model_copy(update={"share_caches": False}))
    (finding,) = unshared.check("user", "caches", spec=older)
    assert "with a home of its own and no volume" in finding.message
