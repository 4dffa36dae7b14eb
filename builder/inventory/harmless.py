"""Which values from another person's environment may be shown: only those that are known to be harmless.

The collect script carries a copy of this file, so it keeps to the standard library of Python 3.8.
"""

import hashlib
import re

HIDDEN = "(hidden)"

_NUMBER = r"-?\d{1,12}(\.\d+)?(e-?\d+)? ?([kmgt]i?b?|m?s)?"
_PATH = r"[\w./~${}+@-]*"
_SYSTEM_FOLDERS = "usr|opt|root|etc|var|tmp|dev|run|lib|lib64|mnt|srv|data|cache|scratch|workspace|models?"
# Each pair is a pattern for names, and one for the values that are harmless under such a name.
_HARMLESS = (
    (r".*", r"|-?\d{1,3}(\.\d{1,3})?|true|false|on|off|yes|no|none|all|auto|debug|info|warn(ing)?|error"),
    (r".*", rf"(~|/({_SYSTEM_FOLDERS}))(/{_PATH})?"),
    (r".*(SIZE|_LEN|LENGTH|BYTES|_MB|_GB|TIMEOUT|INTERVAL|SECONDS|_MS|_BS|THRESHOLD|LIMIT)", _NUMBER),
    (r"(.*_)?((MAX|MIN|NUM)_.*|PORT)", _NUMBER),
    (r".*VERSION", r"v?\d+(\.\d+)+([-+.]?[a-z]{0,4}[\d.]{1,8}){0,3}"),
    (
        r"(.*_)?(BACKEND|MODE|DTYPE|QUANTIZATION|ALGORITHM|PARSER|POLICY|LEVEL|FORMAT)",
        r"[a-z][a-z\d_-]{0,23}",
    ),
    (
        r"((LD_)?LIBRARY_|PYTHON|C|CUDA_|MODEL_|TOKENIZER_)?PATH|LD_PRELOAD|(CUDA_|HF_)?HOME|VIRTUAL_ENV|MODEL"
        r"|.*CACHE_(DIR|PATH)",
        rf"{_PATH}(:{_PATH})*",
    ),
    (
        r"(CUDA|NVIDIA)_VISIBLE_DEVICES|CUDA_(MODULE_LOADING|DEVICE_ORDER)|(.*_)?CUDA_ARCH_LIST|ARCH"
        r"|NVIDIA_(REQUIRE_CUDA|DRIVER_CAPABILITIES|PRODUCT_NAME)|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_LOGS"
        r"|NCCL_(DEBUG(_SUBSYS)?|ALGO|PROTO|IB_HCA|NET(_PLUGIN)?)|(NCCL|GLOO)_SOCKET_IFNAME"
        r"|UCX_(TLS|NET_DEVICES)|FI_PROVIDER|LANG|LC_ALL|TZ|DEBIAN_FRONTEND|CC|CXX",
        r"[\w.,:;=<>^+/ -]*",
    ),
)
# NAME=value, --flag value and "name": value. A value in quotes may hold spaces.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[A-Za-z_-][\w.-]{0,99}=(?!=)|--\w[\w.-]{0,99}\ +(?!-)|["'][\w.-]{1,99}["']:\ *)
    (?P<value>"(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]{0,4000}\]|\S*[^\s,;)\]}'"`])""",
    re.VERBOSE,
)
_REQUIREMENT_OR_IMAGE = re.compile(
    r"""["']?([\w.\[\],-]+[<>=!~]=\d[\w.+*,<>=!]*|[a-z\d.-]+/[a-z\d./_-]+:[\w.-]+)["']?"""
)


def shareable(name: str, value: str) -> str:
    """Returns the value of a variable or a flag without home folders if it is harmless, or else HIDDEN."""
    key, shown = name.lstrip("-").replace("-", "_").upper(), without_home(value)
    bare = shown.strip("'\" ")
    known = len(bare) <= 8000 and "://" not in bare
    if known and any(re.fullmatch(n, key) and re.fullmatch(v, bare, re.I) for n, v in _HARMLESS):
        return shown
    return HIDDEN


def shareable_variables(variables: "dict[str, str]") -> "tuple[dict[str, str], dict[str, str]]":
    """Returns the variables as they may be shown, and the sha256 of each value that this hides."""
    shown = {name: shareable(name, value) for name, value in variables.items()}
    hidden = (name for name in shown if shown[name] == HIDDEN != variables[name])
    return shown, {name: hashlib.sha256(ascii(variables[name]).encode()).hexdigest() for name in hidden}


def shareable_line(line: str) -> str:
    """Returns a command or a line of a log with the value of each setting in it as `shareable` gives it."""

    def shown(setting: "re.Match[str]") -> str:
        name, value = setting["name"], setting["value"]
        if name.endswith(" ") and _REQUIREMENT_OR_IMAGE.fullmatch(value):
            return setting[0]  # The flag before it takes no value.
        if name == "--env " and "=" in value:
            return name + shareable_line(value)
        return name + shareable(name.strip("\"':= "), value)

    return _SETTING.sub(shown, line)


def without_home(text: str) -> str:
    return re.sub(r"(?<![\w.-])(?:/home|/Users)/[^/:\s]+", "~", text)
