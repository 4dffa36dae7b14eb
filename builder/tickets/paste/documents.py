"""JSON inside a paste: `gpubake collect`, `docker inspect` and `pip list --format json`."""

import json
import re
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from builder.binary.cuda import cuda_major, is_renamed
from builder.errors import BadInput, refuse_newer_format
from builder.inventory.builds import NO_CUDA
from builder.spec.fields import Name
from builder.tickets.collect_script import FORMAT, MARK
from builder.tickets.paste.host import arch_in, gpu_in, minor, read_host_row, read_image, read_variable
from builder.tickets.paste.model import Draft, public_url

_START = re.compile(r'(?:\[\s{0,99})?\{\s{0,99}"')
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.A)
_MAX_DOCUMENTS = 100


class _Package(BaseModel):
    name: Name
    version: str
    requires: tuple[str, ...] = ()
    needs: tuple[str, ...] | None = None
    url: str | None = None
    editable: bool = False
    files: str | None = None


class _Collected(BaseModel):
    format: Literal[1] = Field(alias=MARK)
    python: str
    machine: str
    glibc: str = ""
    os: str = ""
    gpus: tuple[str, ...] = ()
    driver: str = ""
    nvcc: str = ""
    env: dict[str, str] = {}
    hidden: dict[str, str] = {}
    packages: tuple[_Package, ...]


def read_documents(draft: Draft, text: str, source: str) -> str:
    """Reads every document that it knows, and returns the text with their lines left empty."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    for _ in range(_MAX_DOCUMENTS):
        if not (start := _START.search(text, position)):
            break
        try:
            document, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.end()
            continue
        entries = [_lower(each) for each in (document if isinstance(document, list) else [document])]
        if [entry for entry in entries if _read(draft, entry, source)]:
            blank = "\n" * text.count("\n", start.start(), position)
            text, position = text[: start.start()] + blank + text[position:], start.start()
    if f'"{MARK}"' in text.lower():
        message = f"{source} holds the output of `gpubake collect`, cut short or changed on the way"
        raise BadInput(message, ways_out=["ask for it as an attached file"])
    return text


def _lower(table: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()} if isinstance(table, dict) else {}


def _strings(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _read(draft: Draft, entry: dict[str, Any], source: str) -> bool:
    name, version = entry.get("name"), entry.get("version")
    if MARK in entry:
        _collected(draft, entry, source)
    elif isinstance(entry.get("installed"), list):
        _pip_inspected(draft, entry)
    elif isinstance(entry.get("install"), list) and "pip_version" in entry:
        pass  # A report of what pip would install.
    elif "build_string" in entry and "py" not in str(entry["build_string"]).lower():
        read_host_row(draft, str(name), _printable(str(version)))  # One of conda's C libraries.
    elif "repodigests" in entry or isinstance(entry.get("config"), dict):
        _inspected(draft, entry)
    else:
        return _add(draft, entry, "pip list", editable="editable_project_location" in entry)
    return True


def _add(draft: Draft, table: dict[str, Any], kind: str, **more: Any) -> bool:
    name, version = table.get("name"), table.get("version")
    if not (isinstance(name, str) and isinstance(version, str) and _NAME.fullmatch(name)):
        return False
    draft.add(name, _printable(version), kind, **more)
    return True


def _printable(version: str) -> str:
    return re.sub(r"[^\w.+!~:-]", "", version, flags=re.A)[:80]


def _pip_inspected(draft: Draft, entry: dict[str, Any]) -> None:
    markers = _lower(entry.get("environment"))
    draft.state(python=minor(str(markers.get("python_version"))))
    draft.state(arch=arch_in(str(markers.get("platform_machine"))))
    for installed in map(_lower, entry["installed"]):
        metadata, origin = _lower(installed.get("metadata")), _lower(installed.get("direct_url"))
        requires = tuple(_strings(metadata.get("requires_dist"))) or None
        url = next(map(public_url, _strings(origin.get("url"))), None)
        editable = _lower(origin.get("dir_info")).get("editable") is True
        _add(draft, metadata, "pip inspect", requires=requires, url=url, editable=editable)


def _inspected(draft: Draft, entry: dict[str, Any]) -> None:
    draft.formats["docker inspect"] = None
    config = _lower(entry.get("config"))
    draft.state(arch=arch_in(" ".join(_strings(entry.get("architecture")))))
    for variable in _strings(config.get("env")):
        read_variable(draft, *variable.partition("=")[::2])
    for key, table in (("repodigests", entry), ("repotags", entry), ("image", config)):
        for reference in _strings(table.get(key)):
            if re.fullmatch(r"\w[\w./:@-]{0,400}", reference, re.A):
                read_image(draft, reference)


def _collected(draft: Draft, entry: dict[str, Any], source: str) -> None:
    what = "output of `gpubake collect`"
    refuse_newer_format(f"the {what} in {source}", entry[MARK], FORMAT)
    if draft.complete:
        message = f"{source} holds two outputs of `gpubake collect`"
        raise BadInput(message, ways_out=["save each in its own file"])
    try:
        found = _Collected.model_validate(entry)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise BadInput(f"{source}: the {what} is damaged at {place}: {problem['msg']}") from None
    draft.complete = True
    draft.formats["gpubake collect"] = None
    draft.state(python=minor(found.python), arch=arch_in(found.machine), glibc=minor(found.glibc))
    draft.state(base=found.os, toolkit=minor(found.nvcc), gpu=gpu_in(" ".join(found.gpus), draft.spec))
    read_host_row(draft, "driver", _printable(found.driver))
    draft.env.update(found.env)
    draft.hidden.update(found.hidden)
    for package in found.packages:
        draft.add(
            package.name,
            _printable(package.version),
            "gpubake collect",
            requires=package.requires,
            cuda=_cuda(package.needs),
            own_runtime=any(map(is_renamed, filter(cuda_major, package.needs or ()))),
            url=package.url and public_url(package.url),
            editable=package.editable,
        )
        if package.files:
            draft.fingerprints[package.name] = package.files


def _cuda(needs: tuple[str, ...] | None) -> int | None:
    """Returns the one CUDA major that the libraries link, NO_CUDA for none, or None if unknown or several."""
    majors = {cuda_major(library) for library in needs or ()} - {None}
    return majors.pop() if len(majors) == 1 else NO_CUDA if needs == () else None
