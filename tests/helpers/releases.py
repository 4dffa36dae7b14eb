"""Two releases of a small server that declares its flags and variables in SGLang's ways."""

_ARGS = """
import dataclasses
from dataclasses import dataclass
from typing import Annotated, get_args, get_type_hints

@dataclass
class Arg:
    help: str = ""
    fallback: object = None

@dataclass
class ServerArgs:
    tp: Annotated[int, Arg("Ranks.")] = 1
    FIELDS

    def add_cli_args(parser):
        for each in dataclasses.fields(ServerArgs):
            kind, note = get_args(get_type_hints(ServerArgs, include_extras=True)[each.name])
            name = "--" + each.name.replace("_", "-")
            parser.add_argument(name, type=kind, default=each.default, help=note.help)

    def resolve(self):
        if self.interval is None:
            self.interval = 2 * self.tp
"""
_ENVIRON = """
import os, warnings

class Setting:
    def __init__(self, default, was=None, secret=False):
        self.default = default

def on_amd():
    import torch
    return torch.version.hip is not None

class Envs:
    SGLANG_CHECK_MEMORY = Setting(True)
    SGLANG_IDLE = Setting(4)
    SGLANG_MASK = Setting(None)
    SGLANG_COMPILER = Setting(False)
    SETTINGS

def forward(old, new, convert):
    if old in os.environ:
        warnings.warn(f"{old} is deprecated.")
        os.environ[new] = convert(os.environ[old])
"""
_RUN = """
def start():
    if envs.SGLANG_MASK.is_set():
        raise ValueError("Use --mask.")
    envs.SGLANG_IDLE.set(1)
    return envs.SGLANG_CHECK_MEMORY.get(), envs.SGLANG_FUSE.get(), envs.SGLANG_TREE_BACKEND.get()
OTHERS = os.getenv("SGL_COMPILER"), os.getenv("SGLANG_ENABLE_FAST_PATH_FOR_LONG_PROMPTS")
"""


def _release(fields, settings, more_environ, more_run, files):
    return {
        "sglang/__init__.py": "",
        "sglang/launch_server.py": "",
        "sglang/srt/server_args.py": _ARGS.replace("FIELDS", "\n    ".join(fields)),
        "sglang/srt/environ.py": _ENVIRON.replace("SETTINGS", "\n    ".join(settings)) + more_environ,
        "sglang/srt/run.py": _RUN + more_run,
        "sglang/test/helper.py": "envs.SGLANG_IDLE.get()",
        **files,
    }


OLD = _release(
    [
        'ratio: Annotated[float, Arg("A share.")] = 0.8',
        'interval: Annotated[int, Arg("Steps.")] = 0',
        'threshold: Annotated[float, Arg("0 turns it off.")] = 0.0',
        'rejoin: Annotated[int, Arg("Old.")] = 0',
    ],
    [
        'SGLANG_FUSE = Setting(True, was="SGLANG_OLD_FUSE")',
        'SGLANG_TREE_BACKEND = Setting("python")',
        "SGLANG_SCATTER = Setting(False)",
        "SGLANG_ADMIN_KEY = Setting(None)",
    ],
    'forward("SGLANG_SKIP_MEMORY", "SGLANG_CHECK_MEMORY", lambda value: "0" if value == "1" else "1")\n',
    """
def more():
    if os.getenv("SGLANG_V2") is not None:
        logger.warning("SGLANG_V2 is always on.")
    return os.getenv("SGLANG_ROWS", "8192"), os.getenv("SGLANG_SPLIT"), get_bool_env_var("SGLANG_MOVED")
""",
    {"sglang/srt/fusion.py": "def fuse(): ...", "sglang/srt/hooks.py": "def early(): ...\ndef late(): ..."},
)
NEW = _release(
    [
        'ratio: Annotated[float, Arg("A share.", fallback=0.8)] = None',
        'interval: Annotated[int, Arg("Steps.")] = None',
        'threshold: Annotated[float, Arg("1 turns it off.")] = 1.0',
    ],
    [
        "SGLANG_FUSE = Setting(True, secret=True)",
        'SGLANG_TREE_BACKEND = Setting("rust")',
        "SGLANG_SCATTER = Setting(on_amd)",
        'SGLANG_ADMIN_KEY = Setting("hunter")',
        "SGLANG_MOVED = Setting(False)",
    ],
    "",
    'ROWS = os.getenv("SGLANG_ROWS", "0"), envs.SGLANG_MOVED.get()\n',
    {"sglang/srt/layers/fusion.py": "def fuse(): ...", "sglang/srt/hooks.py": "def early(): ..."},
)
