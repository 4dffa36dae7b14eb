"""Source trees of made-up packages, and git repositories of them."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

# A build back end that needs no index: it packs the folder `package`, and a file that it generates.
BACKEND = """
import os, pathlib, tomllib, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    settings = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
    project = settings["project"]
    name, version = project["name"], project.get("version") or os.environ["SETUPTOOLS_SCM_PRETEND_VERSION"]
    requires = project["dependencies"] if "dependencies" in project else settings["tool"]["computed"]
    info, files = f"{name}-{version}.dist-info", {}
    for path in sorted(pathlib.Path(name).rglob("*.py")):
        files[str(path)] = path.read_text()
    files[f"{name}/generated.py"] = f"flavour = {os.environ.get('FLAVOUR')!r}"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n" + "".join(
        f"Requires-Dist: {each}\\n" for each in requires
    )
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/entry_points.txt"] = f"[console_scripts]\\n{name} = {name}:main\\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl"
"""


def pyproject(name="app", version="1", dependencies=(), build=("backend",), more=""):
    """With no `version`, it comes from git."""
    build = [*build, *([] if version else ["setuptools-scm"])]
    return (
        f'[build-system]\nrequires = {json.dumps(build)}\nbuild-backend = "backend"\n'
        f'[project]\nname = "{name}"\ndependencies = {json.dumps(list(dependencies))}\n'
        + (f'version = "{version}"\n' if version else 'dynamic = ["version"]\n')
        + more
    )


class Tree:
    def __init__(self, root, files):
        self.root = root
        self.write(files)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", "-C", self.root, *who, *arguments], text=True).strip()

    def commit(self, files=None, tag=None):
        """Returns the new commit's hash."""
        self.write(files or {})
        if not (self.root / ".git").exists():
            self.git("init", "-q", "--initial-branch=main")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "change")
        if tag:
            self.git("tag", tag)
        return self.git("rev-parse", "HEAD")

    @property
    def url(self):
        return f"git+{self.root.as_uri()}"


def make_sdist(folder, name, version, files=None, *, requires=(), dynamic=False):
    """Writes an sdist. Unless it is `dynamic`, its PKG-INFO has requirements that can be relied on."""
    info = f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n" + "Dynamic: Requires-Dist\n" * dynamic
    info += "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = files or {"pyproject.toml": pyproject(name, version, requires), f"{name}/__init__.py": "x = 1"}
    path = Path(folder, f"{name}-{version}.tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        for member, text in {"PKG-INFO": info, **files}.items():
            header = tarfile.TarInfo(f"{name}-{version}/{member}")
            header.size = len(text.encode())
            archive.addfile(header, io.BytesIO(text.encode()))
    return path
