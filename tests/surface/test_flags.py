"""The flags that are read from a source, against the parser that the same source builds when it is run."""

import importlib
import itertools
import sys
import zipfile

import pytest

from builder.deploy.recipes.flags import judge_flags
from builder.deploy.recipes.recipe import Flag
from builder.spec.load import load_spec, packaged_constraints, stacks_in
from builder.spec.lock import read_lock
from builder.spec.support import RecipeSources
from builder.surface.flags import server_parser
from builder.surface.imports import Exports
from builder.surface.source import Source, from_wheel
from builder.surface.variables import read_variables

CONFIG = '''
import enum
from dataclasses import dataclass, field
from typing import Literal, Optional

Mode = Literal["fast", "very_slow"]
LIMIT = 4 * 2**10

class Level(enum.Enum):
    LOW = 1
    HIGH = 2

@dataclass
class Base:
    port: int = 8000
    """Where it listens."""

@dataclass
class Config(Base):
    mode: Mode = "fast"
    limit: Optional[int] = LIMIT
    share: float | None = None
    enable_cache: bool = True
    hosts: list[str] = field(default_factory=lambda: ["a"])
'''
CLI = """
import argparse, dataclasses, json, typing
from .config import Config, Level

class Paired(argparse.BooleanOptionalAction):
    def __init__(self, option_strings, dest, **more):
        super().__init__(option_strings, dest, **more)
        self.option_strings += [each.replace("enable", "disable") for each in option_strings]

class Retired(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None):
        parser.error(f"{option_string} is no more")

class Parser(argparse.ArgumentParser):
    def __init__(self):
        super().__init__(add_help=False)
        self.register("action", argparse.BooleanOptionalAction, Paired)

def optional(kind):
    return lambda text: None if text == "None" else kind(text)

def settings(hint):
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is typing.Literal:
        return {"choices": args, "type": lambda text: text.lower().replace("-", "_")}
    if origin is list:
        return {"nargs": "+"}
    return {"type": optional(args[0]) if type(None) in args else hint}

def declare(parser):
    group = parser.add_argument_group("config")
    for each in dataclasses.fields(Config):
        default = each.default_factory() if each.default is dataclasses.MISSING else each.default
        group.add_argument(f"--{each.name.replace('_', '-')}", default=default, **settings(each.type))
    parser.add_argument("--level", "-lv", choices=[each.name.lower() for each in Level])
    parser.add_argument("--extra", type=json.loads)
    parser.add_argument("--old", action=Retired, nargs=0)
"""
SOURCES = RecipeSources.model_validate({"parser": "toy.cli:declare", "parser-class": "toy.cli:Parser"})


@pytest.fixture
def read(tmp_path):
    def run(cli=CLI, sources=SOURCES):
        with zipfile.ZipFile(tmp_path / "toy.whl", "w") as wheel:
            for name, text in {"__init__": "", "config": CONFIG, "cli": cli}.items():
                wheel.writestr(f"toy/{name}.py", text)
        return server_parser(from_wheel("toy 1", tmp_path / "toy.whl"), sources)

    return run


def takes(parser, name, *values):
    return len(parser.meanings(name)) == 1 and not parser.refusal(name, values)


def test_it_agrees_with_the_real_parser(read, tmp_path, monkeypatch):
    ours = read()
    monkeypatch.syspath_prepend(tmp_path / "toy.whl")
    cli = importlib.import_module("toy.cli")
    for name in ("toy", "toy.cli", "toy.config"):
        del sys.modules[name]
    cli.declare(real := cli.Parser())

    def really_takes(*words):
        try:
            return bool(real.parse_args(words))
        except SystemExit:
            return False

    assert not ours.gaps
    assert {name: each.default for name, each in ours.options.items()} == {
        name: each.default for name, each in real._option_string_actions.items()
    }
    assert {"--port", "--no-enable-cache", "--disable-cache"} <= ours.options.keys()
    names = [*ours.options, "--po", "--l", "--no-port", "--enable_cache"]
    values = [[], ["7"], ["0.5"], ["None"], ["high"], ["Very-Slow"], ['{"a": 1}'], ["a", "b"]]
    lines = [(name, *given) for name, given in itertools.product(names, values)]
    assert [line for line in lines if takes(ours, *line) != really_takes(*line)] == []
    assert ours.options["--port"].help == "Where it listens."


def test_a_stacks_spellings_are_data(read):
    spellings = {"underscores": True, "dotted_keys": True, "joined_flags": {"-P": "--port"}}
    lines = [("--no_enable_cache",), ("--extra.some_key", "word"), ("-P80",), ("-P", "80")]
    plain, flexible = read(), read(sources=SOURCES.model_copy(update=spellings))
    assert all(takes(flexible, *line) and not takes(plain, *line) for line in lines)
    assert not any(takes(flexible, *line) for line in [("--port.key", "1"), ("-Px",)])


@pytest.mark.parametrize(
    "line",
    [
        "plugin.add_flags(parser)",
        "for name in plugin.NAMES: parser.add_argument(name)",
        "parser.add_argument(f'--{plugin.NAME}')",
        "raise ValueError",
    ],
)
def test_code_that_cannot_be_followed_is_a_gap(read, line):
    parser = read(f"{CLI}    import plugin\n    {line}\n")
    assert parser.gaps
    assert takes(parser, "--port", "80")


def test_what_depends_on_the_machine_is_not_guessed(read):
    more = """
    import torch
    choices, default = ["cpu"], 1
    if torch.cuda.is_available():
        choices.append("cuda")
        default = 2
    parser.add_argument("--device", choices=choices, default=default)
"""
    option = read(CLI + more).options["--device"]
    assert (option.kind, option.choices, option.computed) == ("unknown", (), True)


@pytest.mark.parametrize(
    ("values", "severities"), [((), []), (("org/model",), ["skipped"]), (("true",), ["error"])]
)
def test_a_model_after_a_switch_is_no_error(read, values, severities):
    parser = read(f"{CLI}    parser.add_argument('model', nargs='?')\n")
    flag = Flag("--enable-cache", values, "run.sh:1")
    verdicts = judge_flags("run.sh", [flag], parser, load_spec(packaged_constraints()))
    assert [each.severity for each in verdicts.findings] == severities


def test_no_code_is_run(read, tmp_path):
    mark = tmp_path / "mark"
    lines = [f"open({str(mark)!r}, 'w')", f"import os; os.mkdir({str(mark)!r})", "while True: pass"]
    assert takes(read(CLI + "".join(f"    {line}\n" for line in lines)), "--port", "80")
    assert not mark.exists()


def test_a_source_is_read_once_for_its_hash(read, tmp_path):
    first = read(f"{CLI}    parser.add_argument('--range', default=(0, float('inf')))\n")
    unreadable = Source("toy 1", from_wheel("", tmp_path / "toy.whl").key, list, None)
    assert server_parser(unreadable, SOURCES).options == first.options


@pytest.mark.parametrize("stack", stacks_in(packaged_constraints()))
def test_the_flags_of_every_committed_lock_are_shipped(stack):
    spec = load_spec(packaged_constraints(), stack)
    locks = map(read_lock, packaged_constraints().glob("locks/*.toml"))
    hashes = {locked.sha256 for lock in locks if (locked := lock.package(spec.stack.name))}
    parsers = [server_parser(Source("", each, list, None), spec.support.recipe) for each in hashes]
    assert parsers
    assert all(takes(each, "--port", "80") and not each.gaps for each in parsers)
    for source in (Source("", each, list, None) for each in hashes):
        assert len(read_variables(source, spec.support.recipe).table) > 100
        assert stack in Exports(source).modules


def test_the_shipped_vllm_takes_units_in_json_and_refuses_broken_json():
    spec = load_spec(packaged_constraints(), "vllm")
    wheel = read_lock(packaged_constraints() / "locks/vllm-v0.36.0-cu130-amd64.toml").package("vllm")
    parser = server_parser(Source("", wheel.sha256, list, None), spec.support.recipe)
    assert takes(parser, "--kv-transfer-config", '{"kv_buffer_size": 80m}')
    assert not takes(parser, "--kv-transfer-config", "{kv_role: kv_both}")


def test_a_record_is_given_as_a_json_object_and_its_fields_have_defaults(read):
    parser = read(
        "import dataclasses, pydantic\n"
        "@dataclasses.dataclass\nclass Kernels:\n    tune: bool = False\n"
        "def build(parser):\n"
        "    parse = pydantic.TypeAdapter(Kernels).validate_json\n"
        "    parser.add_argument('--kernels', type=parse, default=Kernels())\n",
        RecipeSources(parser="toy.cli:build"),
    )
    assert [takes(parser, "--kernels", each) for each in ('{"tune": true}', "{tune}", "7")] == [
        True,
        False,
        False,
    ]
    assert parser.options["--kernels"].keys == {"tune": (False, False)}
