import io
import re
import sys

import pytest

from builder import progress
from builder.checks.live.session import ProbeSession, Task
from builder.inventory.model import from_lock
from tests.helpers.runs import wait_until

pytestmark = pytest.mark.engine


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
def test_a_terminal_shows_how_many_tasks_are_done_and_which_is_running(sample, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_enabled", True)
    monkeypatch.setenv("TERM", "xterm")
    facts = (sample.stack.project.spec, sample.lock.target, from_lock(sample.lock), {})
    session = ProbeSession(sample.engine, sample.image, *facts)
    tasks = {
        "survey": Task("survey.survey"),
        "sleeper": Task("toolkit.program", {"path": "/.gpubake/sleep.py", "sm": 90}),
    }
    with session.started(tasks, files={"sleep.py": "import time; time.sleep(600)"}):
        wait_until(lambda: re.search("1/2.*sleeper", terminal.getvalue()))
