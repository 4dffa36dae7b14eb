"""The commands and the Python that the docs show. Each command parses, and those that need no engine run."""

import ast
import itertools
import re
import shlex
import subprocess
import zipfile
from pathlib import Path

import click
import pytest

from builder.cli.main import cli
from tests.helpers.cli import gpubake
from tests.helpers.registries import put_image
from tests.helpers.stack import RELEASE, platform_tag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Any other command is only parsed. Before adding one, give its paths and images stand-ins below.
RUN = {"lock", "why", "export", "render", "targets", "init", "install", "check", "diff", "pin"}
RUN |= {"collect", "diagnose", "reproduce"}
# The first two need an engine, and the others need more than the small stack's index has.
NOT_RUN = {"--model", "--source", "--stack", "--extra"}
# The small stack has one release and few packages.
STAND_INS = {"--release": RELEASE, "--upgrade": "tinydep"}
FREEZE = "sglang==0.5.22\ntorch==2.14.1\nnvidia-cuda-runtime==13.0.96\nnvidia-cuda-runtime-cu12==12.9.79\n"


def blocks(*languages):
    for page in PAGES:
        for indent, language, text in re.findall(r"(?ms)^( *)```(\w*)\n(.*?)^\1```", page.read_text()):
            if language in languages:
                yield page.name, language, re.sub(rf"(?m)^{indent}", "", text)


def shown_commands():
    """Yields the words of each call of gpubake or make in a block of shell."""
    for _, language, text in blocks("sh", "console"):
        for line in text.replace("\\\n", " ").splitlines():
            if language == "sh" or line.startswith("$ "):
                lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="|&;>")
                lexer.whitespace_split = True
                command = []
                for word in [*lexer, ";"]:
                    if word.strip("|&;>"):
                        command.append(word)
                        continue
                    if command[:1] in (["gpubake"], ["make"]):
                        yield tuple(command)
                    command = []


def gpubake_arguments(words):
    """Returns the arguments that gpubake gets, or None for a make target that does not call it."""
    if words[0] == "gpubake":
        return list(words[1:])
    for variable in (word.partition("=")[0] for word in words if "=" in word):
        assert re.search(rf"[,(]{variable}\)", (ROOT / "Makefile").read_text()), f"make ignores {variable}"
    dry_run = ["make", "--dry-run", "--old-file=.venv/.run", "--old-file=.venv/.dev", *words[1:]]
    printed = subprocess.check_output(dry_run, cwd=ROOT, text=True, env={"PATH": "/usr/bin:/bin"})
    call = re.search(r"(?m)^\.venv/bin/gpubake (.*)", printed)
    return shlex.split(call[1]) if call else None


def parse(arguments):
    """Returns the command's name and its context. A path that the docs name need not exist."""
    arguments = arguments[2:] if arguments[0] == "-C" else arguments
    command = cli.get_command(click.Context(cli), arguments[0])
    assert command, f"there is no command {arguments[0]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(click.Path, "convert", lambda self, value, *_: value)
        return arguments[0], command.make_context(arguments[0], arguments[1:])


COMMANDS = sorted(set(shown_commands()))


def test_the_pages_show_commands_and_python():
    assert {"lock", "check", "image", "pin"} <= {words[1] for words in COMMANDS}
    assert "api.md" in {page for page, _, _ in blocks("python")}


@pytest.mark.parametrize("words", COMMANDS, ids=shlex.join)
def test_a_command_parses(words):
    if arguments := gpubake_arguments(words):
        assert parse(arguments)[1].args == []


def test_a_command_named_in_a_sentence_has_the_options_that_it_is_given():
    unknown = []
    for page in PAGES:
        for name, rest in re.findall(r"`gpubake ([a-z]+)\b([^`\n]*)`", page.read_text()):
            command = cli.get_command(click.Context(cli), name)
            known = {
                "--help",
                *(o for p in getattr(command, "params", ()) for o in p.opts + p.secondary_opts),
            }
            if not command or set(re.findall(r"(?<!\S)--[\w-]+", rest)) - known:
                unknown.append(f"{page.name}: gpubake {name}{rest}")
    assert unknown == []


@pytest.fixture
def project(unbuilt_stack, monkeypatch):
    """The small stack as the current folder, with its amd64 wheels installed in `venv`."""
    folder, wheels = unbuilt_stack.folder, unbuilt_stack.index.folder
    monkeypatch.chdir(folder)
    for pattern in ("sglang-*", "tinydep-*", f"*{platform_tag('amd64')}*"):
        for wheel in wheels.glob(pattern):
            if not wheel.name.startswith(("uv-", "mooncake", "nvidia_cuda_runtime_cu12")):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(folder / "venv/lib/python3.11/site-packages")
    (folder / "ticket.txt").write_text(FREEZE)
    (folder / "launch.sh").write_text("python -m sglang.launch_server --port 30000\n")
    return folder


def with_stand_ins(arguments, registry):
    """Returns the arguments with local stand-ins for the images, files and folders that they name."""
    name, context = parse(arguments)
    given = context.params
    stand_ins = {value: STAND_INS[flag] for flag, value in itertools.pairwise(arguments) if flag in STAND_INS}
    stand_ins |= {value: "launch.sh" for flag, value in itertools.pairwise(arguments) if flag == "--recipe"}
    if name == "check":
        stand_ins[given["subject"]] = "venv"
    elif name == "install":
        stand_ins[given["folder"]] = "new-venv"
    elif name == "diff":
        stand_ins |= {given["a"]: "venv", given["b"]: "venv/"}
    elif name in ("diagnose", "reproduce"):
        stand_ins[given.get("file") or given["source"]] = "ticket.txt"
    elif name == "pin":
        Path("deploy.yaml").write_text(f"image: {registry.host}/app:1\n")
        put_image(f"{registry.host}/app:1")
        put_image(f"{registry.host}/app:2", content=b"2")
        stand_ins |= dict.fromkeys(given["files"], "deploy.yaml") | {given["to"]: f"{registry.host}/app:2"}
    more = {"reproduce": ["--no-build"], "init": [] if given.get("schema") else ["new"]}.get(name, [])
    return [name, *(stand_ins.get(word, word) for word in arguments[arguments.index(name) + 1 :]), *more]


def test_the_commands_that_need_no_engine_run(project, registry):
    failed, ran = [], set()
    for words in COMMANDS:
        arguments = gpubake_arguments(words)
        if not arguments or parse(arguments)[0] not in RUN or NOT_RUN & {*arguments}:
            continue
        arguments = with_stand_ins(arguments, registry)
        outside = [word for word in arguments if re.search(r"(^|[=:])[/~]|\.\./", word)]
        assert not outside, f"{shlex.join(words)} would reach outside the test's folder: it needs a stand-in"
        result = gpubake(*arguments)
        gives_a_verdict = arguments[0] in ("check", "diagnose", "diff", "reproduce") or "--check" in arguments
        if result.exit_code not in (0, int(gives_a_verdict)):
            failed.append(f"{shlex.join(words)}: {result.stderr}")
        ran.add(arguments[0])
    assert failed == []
    assert {"lock", "why", "check", "diff", "diagnose", "reproduce", "pin", "init", "install"} <= ran


def test_the_python_parses_and_the_examples_of_the_api_run(project, capsys):
    for page, _, code in blocks("python"):
        ast.parse(code, page)
        if "from builder import api" in code:
            exec(code.replace('"/opt/sglang"', '"venv"'), {})
    assert capsys.readouterr().out.startswith("2.14.1 13 ")
    assert list(project.glob("dockerfiles/*/Dockerfile"))
