"""A user's machine for the engine matrix: a home, a project, and commands that run there."""

import contextlib
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import builder
from tests.helpers.daemons import UID, Daemon, link_programs
from tests.helpers.stack import SmallStack


class Machine:
    def __init__(self, folder, index, base):
        folder.chmod(0o755)
        self.folder, self.home, self.uid = folder, folder / "home", 0
        self.programs = link_programs(folder / "bin")
        self.stack = SmallStack(self.home / "project", index, base)
        self.stopping = contextlib.ExitStack()
        (self.home / ".docker").mkdir()
        plugins = {"cliPluginsExtraDirs": [str(self.programs / "cli-plugins")]}
        (self.home / ".docker/config.json").write_text(json.dumps(plugins))
        self.env = {
            "HOME": str(self.home),
            "DOCKER_CONFIG": str(self.home / ".docker"),
            "PATH": f"{self.programs}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": str(Path(builder.__file__).parents[1]),
            "GPUBAKE_ENGINE": "system",
            "GPUBAKE_INDEX_PYPI": index.url,
            "GPUBAKE_CACHE_DIR": str(self.home / "job@2:cache"),  # As Jenkins names a second workspace.
        }

    def started(self, server):
        self.stopping.callback(server.stop)
        return server.start()

    def start_engine(self, **kind):
        self.daemon = self.started(Daemon(self.folder / "engine", self.programs, **kind))
        self.env["DOCKER_HOST"] = self.daemon.host
        return self.daemon

    def become_ordinary_user(self):
        self.uid = UID
        subprocess.run(["chown", "-R", f"{UID}:{UID}", self.home], check=True)

    def docker(self, *arguments):
        return self._run(["docker", *arguments], 0).stdout.strip()

    def gpubake(self, *arguments, status=0):
        return self._run([sys.executable, "-m", "builder", "-C", self.stack.folder, *arguments], status)

    def _run(self, command, status):
        prefix = _as_user(self.uid, self.folder / "opened") if self.uid else []
        start = time.monotonic()
        done = subprocess.run(
            [*prefix, *map(str, command)],
            env=self.env,
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=600,
        )
        shown = map(str, command)
        print(f"$ {shlex.join(shown)}  # {time.monotonic() - start:.1f} s\n{done.stderr}", flush=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done


def _as_user(uid, staging):
    """Returns a command's prefix. Python may lie in root's home, which its own mounts then open."""
    wanted = {
        Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(builder.__file__).parents[1])
    }
    closed = {path: [p for p in path.parents if not p.stat().st_mode & 0o001] for path in sorted(wanted)}
    hidden = [path for path, parents in closed.items() if parents]
    steps = []
    for number, path in enumerate(hidden):
        steps += [["mkdir", "-p", f"{staging}/{number}"], ["mount", "--rbind", path, f"{staging}/{number}"]]
    steps += [
        ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", top] for top in {closed[p][-1] for p in hidden}
    ]
    for number, path in enumerate(hidden):
        steps += [["mkdir", "-p", path], ["mount", "--rbind", f"{staging}/{number}", path]]
    script = "".join(shlex.join(map(str, step)) + "\n" for step in steps) + 'exec "$@"'
    user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return ["unshare", "--mount", "--propagation=slave", "sh", "-ec", script, "sh", *user]
