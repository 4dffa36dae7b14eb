"""Engines, builders and an sshd as users have them, each in a folder and in namespaces of its own."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import time
from pathlib import Path

from builder.host.programs import docker_programs, unpack_programs, write_script
from tests.helpers.registry import closed_port

UID = 54321
"""The ordinary user, who has no entry in /etc/passwd and so owns nothing else."""
BUILDER_IMAGE = f"127.0.0.1:{closed_port()}/buildkit:tests"  # buildx tries a pull first.

_NAMESPACES = ("unshare", "--mount", "--propagation=slave", "--pid", "--kill-child", "--mount-proc")
_NO_FIREWALL = dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False)
_ROOTLESS = {
    "rootlesskit/trixie": ("rootlesskit",),
    "uidmap/bookworm": ("newuidmap", "newgidmap"),
    "libsubid4/bookworm": ("libsubid.so.4.0.0",),
    "slirp4netns/bookworm": ("slirp4netns",),
    "libslirp0/bookworm": ("libslirp.so.0.4.0",),
    "busybox-static/bookworm": ("busybox",),
}

# Neither Debian nor conda-forge ships buildkitd. dockerd holds the same BuildKit, and serves the same API.
_BUILDKITD = """\
#!/bin/sh
if [ "$1" = --version ]; then exit 1; fi
if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
    cd /sys/fs/cgroup && mkdir -p init
    for pid in $(cat cgroup.procs); do echo $pid >init/cgroup.procs; done
    for each in $(cat cgroup.controllers); do echo +$each >cgroup.subtree_control; done
fi
mount -t tmpfs tmpfs /run
exec dockerd --config-file /etc/daemon.json
"""
_BUILDCTL = """\
#!/bin/sh
if [ "$1" = dial-stdio ]; then exec docker-buildx dial-stdio --progress=quiet; fi
exec docker-buildx du
"""


def link_programs(folder):
    """Returns a folder, for PATH, with Docker's programs where every user can run them."""
    (folder / "cli-plugins").mkdir(parents=True)
    for path in docker_programs().iterdir():
        if path.name == "igzip":  # Most users' engines lack it.
            continue
        copy = folder / ("cli-plugins" if path.name == "docker-buildx" else "") / path.name
        try:
            copy.hardlink_to(path)
        except OSError:
            shutil.copy(path, copy)
    return folder


class _Server:
    process = None

    def spawn(self, command, log, **options):
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd="/", start_new_session=True, **options
            )

    def wait_for(self, command, log, **options):
        deadline = time.monotonic() + 120
        while (done := subprocess.run(command, capture_output=True, text=True, **options)).returncode:
            assert self.process.poll() is None and time.monotonic() < deadline, done.stderr + log.read_text()
            time.sleep(0.1)

    def stop(self):
        """Its mounts and processes go with its namespaces."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Daemon(_Server):
    """A dockerd. One that is `far` has another name and network, and does not see the folder `far`."""

    def __init__(self, folder, programs, *, classic=False, far=None, rootless=False):
        self.folder, self.programs = folder, programs
        self.classic, self.far, self.rootless = classic, far, rootless
        self.host = f"unix://{folder}/docker.sock"
        self.cgroup = "/" + re.sub(r"\W+", "-", str(folder)).strip("-")

    def start(self):
        self.folder.mkdir()
        settings = {
            "hosts": [self.host],
            "group": "0" if self.rootless else str(UID),
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.folder / "exec"),
            "pidfile": str(self.folder / "pid"),
            "init-path": str(self.programs / "tini-static"),
            "features": {"containerd-snapshotter": not self.classic},
            "log-level": "warn",
            "bridge": "none",
            **_NO_FIREWALL,
            **({"rootless": True} if self.rootless else {"cgroup-parent": self.cgroup}),
            **({} if self.rootless else {"exec-opts": ["native.cgroupdriver=cgroupfs"]}),
        }
        (self.folder / "daemon.json").write_text(json.dumps(settings))
        # containerd makes a folder in /opt, and dockerd would adopt a system containerd that it saw in /run.
        hidden = ["/opt", "/run/containerd", "/run/docker", *([self.far] if self.far else [])]
        steps = [f"mkdir -p {each}; mount -t tmpfs tmpfs {each}" for each in hidden]
        steps += ["hostname far"] if self.far else []
        dockerd = f"dockerd --config-file {self.folder}/daemon.json"
        steps += self._as_ordinary_user(dockerd) if self.rootless else [f"exec {dockerd}"]
        apart = ["--net", "--uts"] if self.far else []
        command = [*_NAMESPACES, *apart, "tini-static", "--", "sh", "-ec", "; ".join(steps)]
        log = self.folder / "dockerd.log"
        self.spawn(command, log, env={"PATH": f"{self.programs}:/usr/sbin:/usr/bin:/sbin:/bin"})
        self.wait_for([self.programs / "docker", f"--host={self.host}", "version"], log)
        return self

    def _as_ordinary_user(self, dockerd):
        """Returns shell commands that run it under RootlessKit. Only its own mounts know that user."""
        tools, folder = unpack_programs("rootless", _ROOTLESS), self.folder
        (folder / "passwd").write_text(f"root:x:0:0::/:/bin/sh\nuser:x:{UID}:{UID}::{folder}:/bin/sh\n")
        for name in ("subuid", "subgid"):
            (folder / name).write_text("user:3000000:65536\n")
        os.chown(folder, UID, UID)
        kit = f"rootlesskit --state-dir={folder}/kit --copy-up=/run --copy-up=/etc"
        return [
            f"mount -t tmpfs -o mode=755 tmpfs /usr/local; mkdir /usr/local/lib; cp {tools}/* /usr/local/lib",
            "chmod u+s /usr/local/lib/new?idmap; ln -s busybox /usr/local/lib/ip",
            "ldconfig -n /usr/local/lib; mount -t tmpfs tmpfs /dev/net; mknod -m 666 /dev/net/tun c 10 200",
            f"ldconfig -i -X -C {folder}/ld.so.cache /usr/local/lib",
            *(
                f"mount --bind {folder}/{name} /etc/{name}"
                for name in ("passwd", "subuid", "subgid", "ld.so.cache")
            ),
            f"export PATH=$PATH:/usr/local/lib HOME={folder} XDG_RUNTIME_DIR={folder}",
            f"exec setpriv --reuid={UID} --regid={UID} --clear-groups {kit} "
            "--net=slirp4netns --disable-host-loopback --port-driver=builtin "
            f"sh -c 'rm -f /run/docker /run/containerd; exec {dockerd}'",
        ]

    def stop(self):
        super().stop()
        for _ in range(100):  # The kernel ends the namespace's processes in its own time.
            tops = [
                *Path("/sys/fs/cgroup").glob(f"*{self.cgroup}"),
                *Path("/sys/fs/cgroup").glob(self.cgroup[1:]),
            ]
            for group, _, _ in (each for top in tops for each in os.walk(top, topdown=False)):
                with contextlib.suppress(OSError):
                    Path(group).rmdir()
            if not tops:
                break
            time.sleep(0.05)


def write_builder_image(archive, programs):
    """Writes the root file system of a builder's image, with the machine's own buildkitd if it has one."""
    found = {name: shutil.which(name) for name in ("buildkitd", "buildctl")}
    files, scripts = {"runc": programs / "runc"}, {}
    if all(found.values()):
        files |= found
    else:
        files |= {name: programs / name for name in ("dockerd", "containerd", "containerd-shim-runc-v2")}
        files |= {
            "docker-buildx": programs / "cli-plugins/docker-buildx",
            "docker-proxy": programs / "docker-proxy",
        }
        files |= {name: shutil.which(name) for name in ("sh", "mount", "mkdir", "cat")}
        settings = {"data-root": "/var/lib/buildkit", "hosts": ["unix:///run/docker.sock"], "group": "0"}
        settings |= {"features": {"containerd-snapshotter": True}, "bridge": "none", **_NO_FIREWALL}
        scripts = {
            "bin/buildkitd": _BUILDKITD,
            "bin/buildctl": _BUILDCTL,
            "etc/daemon.json": json.dumps(settings),
        }
    needed = subprocess.run(["ldd", *files.values()], capture_output=True, text=True).stdout
    with tarfile.open(archive, "w", dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, f"bin/{name}")
        for library in set(re.findall(r"(/\S+) \(0x", needed)):
            tar.add(library, library[1:])
        for name, text in {**scripts, "tmp/.keep": "", "run/.keep": "", "var/.keep": ""}.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))


def import_builder_image(archive):
    """Returns the arguments of the `docker` command that makes BUILDER_IMAGE."""
    changes = ['ENTRYPOINT ["buildkitd"]', "ENV PATH=/bin DOCKER_HOST=unix:///run/docker.sock HOME=/tmp"]
    return ["import", *(f"--change={change}" for change in changes), str(archive), BUILDER_IMAGE]


class Sshd(_Server):
    """An sshd on a loopback port, whose `docker` talks to `daemon`. `folder/bin` has an ssh with its key."""

    def __init__(self, folder, daemon):
        self.folder, self.daemon, self.port = folder, daemon, closed_port()
        self.host = f"ssh://root@127.0.0.1:{self.port}"

    def start(self):
        folder = self.folder
        (folder / "bin").mkdir(parents=True)
        packages = {"openssh-server/bookworm": ("sshd",), "libwrap0/bookworm": ("libwrap.so.0.7.6",)}
        programs = unpack_programs("sshd", packages | {"openssh-client/bookworm": ("ssh", "ssh-keygen")})
        (folder / "libwrap.so.0").symlink_to(programs / "libwrap.so.0.7.6")
        for key in ("host", "user"):
            subprocess.run(
                [programs / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "known").write_text(f"[127.0.0.1]:{self.port} {(folder / 'host.pub').read_text()}")
        (folder / "passwd").write_text(f"root:*:0:0::{folder}:/bin/sh\nsshd:*:{UID}:{UID}::/:/bin/false\n")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\n"
            f"AuthorizedKeysFile {folder}/user.pub\n"
            "AuthenticationMethods publickey\nStrictModes no\nPidFile none\nMaxSessions 100\n"
            f"SetEnv PATH={self.daemon.programs}:/usr/bin:/bin DOCKER_HOST={self.daemon.host}\n"
        )
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
            "BatchMode yes\nKexAlgorithms curve25519-sha256\n"
            f"ControlMaster auto\nControlPersist 60\nControlPath {folder}/control\n"
        )
        write_script(folder / "bin/ssh", f'#!/bin/sh\nexec {programs}/ssh -F {folder}/ssh_config "$@"\n')
        script = (
            f"mount --bind {folder}/passwd /etc/passwd; mount -t tmpfs -o mode=755 tmpfs /run; "
            f"mkdir /run/sshd; LD_LIBRARY_PATH={folder} exec {programs}/sshd -D -e -f {folder}/sshd_config"
        )
        self.spawn([*_NAMESPACES, "sh", "-ec", script], folder / "sshd.log")
        self.wait_for(
            [folder / "bin/ssh", "-p", str(self.port), "root@127.0.0.1", "true"], folder / "sshd.log"
        )
        return self
