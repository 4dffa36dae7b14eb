"""Reading YAML and JSON: Compose services, Kubernetes containers, CI jobs, and tables of flags."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from builder.deploy.reader.expansion import either
from builder.deploy.reader.image_keys import ImageKeys
from builder.deploy.reader.images import plain_key
from builder.deploy.reader.nodes import Chart, KeyPath, Node, Pair, parse_yaml, without_actions
from builder.deploy.reader.reading import Context, Reading
from builder.deploy.reader.shell import Shell
from builder.deploy.reader.text import LocatedText, join
from builder.deploy.recipes.recipe import Server
from builder.errors import BadInput
from builder.files import read_text
from builder.inventory.builds import matches_any

_COMMAND = ("entrypoint", "command", "cmd", "args")
_SIDE_COMMANDS = ("healthcheck", "livenessprobe", "readinessprobe", "startupprobe", "lifecycle")
_MOUNTS = ("volumes", "tmpfs", "mountPath", "containerPath", "target")
_IMAGE_BELOW = ("image", "container", "container_image", "image_id", "resources", "model", "identity", "name")
_IMAGE_WORDS = {"image", "container", "repository", "docker://"}
_SCRIPT = re.compile(r"(?i)run|commands?|args|cmd|entrypoint|setup|(.*_)?script|.*\.(sh|bash|sbatch|slurm)")
_DOCUMENT = re.compile(r"(?i).*\.(ya?ml|json)|patch|patchesStrategicMerge|values(Content)?|manifests?")
_SWITCH = re.compile(r"(?i)(true|yes|on)|false|no|off|null|~|")


def read_documents(reading: Reading, text: LocatedText, server: Server | None = None) -> None:
    """Reads YAML or JSON. With `server`, the file is a table of that server's flags."""
    is_whole, path, plain = text is reading.text, Path(reading.recipe.source), without_actions(reading, text)
    try:
        roots = parse_yaml(plain)
    except BadInput as error:
        templated = bool(re.search(r"(?<!\$)\{[{%]", text.value))
        if is_whole and not templated:
            raise
        reading.note_missed(text, "it cannot be read as YAML")
        if is_whole or server or reading.mentions_server(text.value):
            message = f"this cannot be parsed as YAML{' until it is rendered' * templated}: {error.message}"
            reading.note_unread(text.place, message)
        return
    shell, environment = Shell(reading), path.with_name(".env")
    if is_whole and any(root.get("services") for root in roots) and environment.is_file():
        settings = LocatedText.of_file(str(environment), read_text(environment, errors="replace"))
        for match in re.finditer(r"""(?m)^(?:export )?(\w+)=["']?([^\s"']+)""", settings.value):
            shell.variables[match[1]] = (settings.cut(*match.span(2)),)  # Compose takes it over a default.
    variables: dict[str, list[Node]] = {}
    for name, nodes in (each for root in roots for each in _ci_variables(root)):
        variables.setdefault(name, []).extend(node for node in nodes if node.scalar)
    for name in [*variables, *variables]:  # Twice, since one may use a later one.
        shell.variables.pop(name, None)
        if variables[name]:
            shell.variables[name] = either(shell.interpolate(node.text) for node in variables[name])
    is_values = is_whole and path.name != "Chart.yaml" and not any(root.get("apiVersion") for root in roots)
    chart = Chart.find(path.resolve().parent) if is_values else None
    for root in roots:
        reader = _Reader(shell, ImageKeys(shell, root, chart, strict=is_whole).read())
        if server and root.is_mapping:
            reader.flags(server, root.entries, (), Context())
        else:
            reader.walk(root, (), Context())
            reader.read_sections()


def _ci_variables(root: Node) -> Iterator[tuple[str, list[Node]]]:
    """Yields the variables, matrices and inputs of a CI workflow, each with its values."""
    for pair, path in ((pair, path) for node, path in root.walk() for pair in node.pairs):
        keys, values = [key for key in (*path, pair.name) if key], pair.value.items or [pair.value]
        if "matrix" in keys[:-1] and "strategy" in keys:
            yield ".".join(key for key in keys[keys.index("matrix") :] if key != "include"), values
        elif path[-3:] == ("parallel", "matrix", "") or path[-1:] in (("env",), ("variables",)):
            yield pair.name, values
        elif pair.name == "default" and path[-2:-1] == ("inputs",):
            yield f"inputs.{path[-1]}", values
        elif pair.name == "value" and path[-2:-1] == ("variables",):
            yield path[-1], values


class _Reader:
    def __init__(self, shell: Shell, images: dict[Node, str]) -> None:
        self.shell, self.reading, self.sources = shell, shell.reading, shell.reading.sources
        self.images = images
        self.in_compose = False
        """Whether the container that is being read is a Compose service."""
        self.seen: set[Node] = set()
        self.sections: dict[Node, tuple[KeyPath, Context]] = {}
        self.engines: list[tuple[KeyPath, bool]] = []
        """Each table that chooses a server, and whether it chooses the stack's."""

    def text(self, node: Node) -> LocatedText:
        return self.reading.unknown(node.written.spelled("{...}")) if node.scalar is None else node.text

    def walk(self, node: Node, keys: KeyPath, context: Context) -> None:
        self.reading.step()
        if node.scalar is None and self.is_section(keys):
            self.sections.setdefault(node, (keys, context))
        elif node.scalar is not None:
            self.scalar(node.text, keys, context)
        elif node not in self.seen:
            self.seen.add(node)
            words, others = [each.text for each in node.items if each.scalar is not None], node.items
            if node.is_mapping:
                self.mapping(node, keys, context)
            elif self.is_command(words):
                self.start(words, self.shell.child(), self.own_container(words[0], context))
                return
            elif len(words) > 1 and keys and _SCRIPT.fullmatch(keys[-1]):
                self.scalar(join(words, "\n"), keys, context)
                others = [each for each in node.items if each.scalar is None]
            for item in others:
                self.walk(item, keys, context)

    def is_section(self, keys: KeyPath) -> bool:
        return any(_ends_in(keys, each) for each in self.sources.sections)

    def is_command(self, words: list[LocatedText]) -> bool:
        """Whether a list holds the words of a server command, rather than whole lines of shell."""
        single = [word.value for word in words if not re.search(r"\s", word.value)]
        return self.reading.mentions_server(" ".join(single)) or (
            len(words) > 1 and words[1].value.startswith("-") and self.reading.mentions_server(words[0].value)
        )

    def own_container(self, text: LocatedText, context: Context) -> Context:
        return context if context.container else replace(context, container=str(text.place))

    def scalar(self, text: LocatedText, keys: KeyPath, context: Context) -> None:
        reading, key, value = self.reading, keys[-1] if keys else "", text.value
        reading.recipe.settings.append((".".join(keys), reading.shown(value), text.place))
        name, equals, _ = value.partition("=")
        reading.variable(text.cut(0, len(name)), text.cut(len(name) + 1) if equals else None)
        for at, package in self.sources.versions.items():
            if _ends_in(keys, at) and value not in ("", "null", "~"):
                reading.recipe.versions.setdefault((package, reading.shown(value)), text.place)
        for at, engine in self.sources.engines.items():
            if _ends_in(keys, at):
                self.engines.append((keys[: -1 - at.count(".")], fnmatchcase(value, engine)))
        for requirement in text.find(r"(?<![\w.-])[\w.-]+(\[[\w,-]+\])?==[\w.+]+"):
            reading.note_version(requirement)
        if key in self.sources.script_keys and value:
            reading.note_unread(text.place, f"{value} was not read: the launcher runs it first", context)
        elif value.startswith("--") and not value.startswith("---"):
            reading.note_loose_flags(text)
        elif re.search(r"\s|^\{", value.strip()):
            self.string(text, key, keys[-2:-1] in (("data",), ("stringData",)), context)

    def string(self, text: LocatedText, key: str, is_file: bool, context: Context) -> None:
        """Reads a string that may be a whole file: a script, a Dockerfile or more YAML."""
        reading, value, context = self.reading, text.value, self.own_container(text, context)
        is_file &= not re.search(r"\.(py|js|lua|go|md|html|toml|ini)$", key)
        is_document = is_file or _DOCUMENT.fullmatch(key) or re.search(r"(?m)^\W*apiVersion\W*:", value)
        if re.search(r"(?i)dockerfile|containerfile", key):
            self.shell.child().read_as(key, text, context)
        elif _SCRIPT.fullmatch(key) or value.startswith("#!"):
            for script in self.shell.fill(text):
                self.shell.child().read_as("script.sh", script, context)
        elif reading.mentions_server(value) and re.search(r"[\s\"'](-|\$)|\n", value):
            self.shell.child().read_as(key, text, replace(context, pulls=False))
        elif is_document and any(word in plain_key(value) for word in _IMAGE_WORDS | reading.images.keys):
            read_documents(reading, text)

    def image_of(self, node: Node, depth: int = 3) -> str:
        """Returns the image that a container, a job or a whole recipe names for itself."""
        below = (child for key in _IMAGE_BELOW if depth and (child := node.get(key)))
        images = (self.image_of(each, depth - 1) for each in below)
        return self.images.get(node) or next(filter(None, images), "")

    def mapping(self, node: Node, keys: KeyPath, context: Context) -> None:
        pairs = node.entries
        # A launcher's own `args` may be a table of another program's settings.
        commands = [pair for pair in pairs if pair.name.lower() in _COMMAND and _is_words(pair.value)]
        commands = [pair for pair in commands if not self.is_section((*keys, pair.name))]
        if (image := self.image_of(node) or self.reading.shown(node.string("image"))) or commands:
            name = image or f"line {node.written.place.line}"
            context = Context(self.reading.containers.setdefault(name, name))
            self.in_compose = keys[:-1] == ("services",)
            self.container(node, commands, context)
        for pair in pairs:
            self.reading.variable(pair.key.text, None if pair.value.scalar is None else pair.value.text)
            if not pair.value.is_mapping:
                self.reading.recipe.keys.setdefault(_as_flag(pair).value, pair.key.text.place)
            if pair not in commands and pair.name.lower() not in _SIDE_COMMANDS:
                self.walk(pair.value, (*keys, pair.name), context)

    def container(self, node: Node, commands: list[Pair], context: Context) -> None:
        reading, shell = self.reading, self.shell.child()
        children = {pair.name.lower(): pair.value for pair in node.entries}
        for variable, value in self.environment(children.get("env") or children.get("environment")):
            shell.assign(variable, (self.interpolated(value, shell),), replace(context, pulls=False))
        for mount in _below(node, _MOUNTS):
            for each in mount.items or [mount]:
                reading.note_mounts(self.interpolated(self.text(each), shell).value)
        if folder := children.get("workingdir") or children.get("working_dir"):
            reading.note_step("PYTHONPATH", context)
            if not reading.in_image(path := self.text(folder).value):
                reading.note_created(path)
        parts = [[pair.value for pair in commands if pair.name.lower() == name] for name in _COMMAND]
        for row in range(max(map(len, parts))):
            nodes = [values[min(row, len(values) - 1)] for values in parts if values]
            self.command(nodes, shell.child(), context)
        for side in (children[key] for key in _SIDE_COMMANDS if key in children):
            for command in filter(_is_words, _below(side, ("test", "command"))):
                self.command([command], shell.child(), context, as_shell=True)

    def environment(self, node: Node | None) -> Iterator[tuple[LocatedText, LocatedText]]:
        yield from ((p.key.text, p.value.text) for p in (node.entries if node else ()) if p.value.scalar)
        for item in node.items if node else ():
            if (name := item.get("name")) and (value := item.get("value")):
                yield self.text(name), self.text(value)
            elif match := re.match(r"(\w+)=", item.scalar or ""):
                yield item.text.cut(0, match.end(1)), item.text.cut(match.end())

    def interpolated(self, text: LocatedText, shell: Shell) -> LocatedText:
        """Returns the text after Compose has filled in its ${NAME}, or Kubernetes its $(NAME)."""

        def fill(match: re.Match[str]) -> LocatedText:
            self.reading.recipe.expanded.add(match[1])
            return (shell.variables.get(match[1]) or (self.reading.unknown(text.cut(*match.span())),))[0]

        if self.in_compose:
            return self.shell.interpolate(text)[0]
        return text.replace(r"\$\(([A-Z_][A-Z0-9_]*)\)", fill)

    def command(self, nodes: list[Node], shell: Shell, context: Context, *, as_shell: bool = False) -> None:
        words: list[LocatedText] = []
        for node in nodes:
            texts = [self.interpolated(self.text(each), shell) for each in node.items or [node]]
            first, after_c = texts[0].value[:1], words and words[-1].value in ("-c", "-lc", "-ec")
            if node.items or (after_c and first not in ("'", '"')):
                words += texts
            elif len(nodes) == 1 and (as_shell or not self.in_compose) and first != "-":
                words += [LocatedText(), texts[0].replace(r"(?<!\\)\n(?=\s*--\w)", lambda _: " ")]
            else:
                words += texts[0].words()
        if words and words[0].value in ("", "CMD-SHELL"):
            shell.read(join(words[1:], " "), context)
        elif words and words[0].value != "NONE":
            self.start(words[words[0].value == "CMD" :], shell, context)

    def start(self, words: list[LocatedText], shell: Shell, context: Context) -> None:
        if words and re.search(r"\s", words[0].value) and not words[0].value.startswith("-"):
            # Some launchers hand the list to a shell, as one command or as lines.
            one_command = any(word.value.startswith("-") for word in words)
            shell.read(join(words, " " if one_command else "\n"), context)
        else:
            spaced = (w.find(r"\S+") if re.match(r"--[\w-]+ \S+$", w.value) else [w] for w in words)
            shell.run_entrypoint([word for each in spaced for word in each], context)

    def read_sections(self) -> None:
        """Reads the tables of flags, but for those of another stack's server."""
        for node, (keys, context) in self.sections.items():
            # The nearest choice counts. An override that makes none follows the first in the file.
            above = [each for each in self.engines if keys[: len(each[0])] == each[0]]
            if not max(above or self.engines[:1] or [((), True)], key=lambda each: len(each[0]))[1]:
                continue
            # Under a key of its own, a table may be split by role, such as prefill.
            by_role = keys[-1] in self.sources.sections
            roles = [p for p in node.entries if by_role and (p.value.is_mapping or p.value.is_null)]
            for role in (each for each in roles if each.value.is_mapping):
                server = self.reading.server(role.key.text.place, context)
                self.flags(server, role.value.entries, keys, context)
            if node.items:
                self.reading.note_server(node.written.place, context, list(map(self.text, node.items)))
            elif own := [pair for pair in node.entries if pair not in roles]:
                self.flags(self.reading.server(node.written.place, context), own, keys, context)

    def flags(self, server: Server, pairs: Sequence[Pair], keys: KeyPath, context: Context) -> None:
        server.is_override = any("override" in key for key in keys)
        swept = any(matches_any(key, self.sources.sweeps) for key in keys)
        for pair in pairs:
            for node in (pair.value.items if swept else None) or [pair.value]:
                self.reading.step()
                switch = None if node.style or node.scalar is None else _SWITCH.fullmatch(node.scalar)
                values = [] if switch else [self.text(each) for each in node.items or [node]]
                off = bool(switch and not switch[1])
                self.reading.flag(server, _as_flag(pair), values, attached=True, off=off)
                for path in (each for each in values if self.reading.in_image(each.value)):
                    self.reading.need("path", path, context)


def _ends_in(keys: KeyPath, pattern: str) -> bool:
    """Returns whether the last keys fit a dotted path, in which `*` stands for any key."""
    parts = pattern.split(".")
    return len(keys) >= len(parts) and all(map(fnmatchcase, keys[-len(parts) :], parts))


def _below(node: Node, keys: Sequence[str]) -> Iterator[Node]:
    """Yields the values of some keys, at any depth."""
    return (pair.value for each, _ in node.walk() for pair in each.pairs if pair.name in keys)


def _is_words(node: Node) -> bool:
    return bool(node.scalar) or (bool(node.items) and all(each.scalar is not None for each in node.items))


def _as_flag(pair: Pair) -> LocatedText:
    return pair.key.text.spelled("--" + pair.name.lstrip("-").replace("_", "-"))
