"""What a Helm chart's templates do with its values, read from their text."""

import re
from dataclasses import dataclass
from pathlib import Path

from builder.deploy.reader.nodes import parse_yaml
from builder.deploy.reader.text import LocatedText
from builder.files import read_text


@dataclass(frozen=True)
class Chart:
    folder: Path
    app_version: str
    templates: str
    has_dependencies: bool

    def _uses(self, key: str) -> list[str]:
        """Returns the lines of the templates that name a value."""
        use = re.compile(rf"\.Values\.{re.escape(key)}\b")
        return [line for line in self.templates.splitlines() if use.search(line)]

    def ignores(self, key: str) -> bool:
        """Returns whether no template can be reading a value."""
        last = re.escape(key.rpartition(".")[2])
        return not self.has_dependencies and not re.search(rf'[."]{last}\b', self.templates)

    def default_tag(self, key: str) -> str:
        """Returns the chart's appVersion if that is what an empty tag stands for, or else an empty string."""
        value, version = rf"\$?\.Values\.{re.escape(key)}", r"\$?\.Chart\.AppVersion"
        fallback = (
            rf":\{{\{{-?\s*({value}\s*\|\s*default\s+{version}|default\s+{version}\s+{value})\s*-?\}}\}}"
        )
        return self.app_version if re.search(fallback, self.templates) else ""

    def needs_plain_tag(self, key: str) -> bool:
        """Returns whether a template adds to a tag, or puts it in a label, where a digest would break it."""
        suffixed = rf"\.Values\.{re.escape(key)}\b[^{{}}]*\}}\}}[\w.-]"
        label = r"(?i)\s*[\w./-]*(version|tag|name)\s*:(?!.*\b(trunc|split\w*|regex\w+)\b)"
        return any(re.search(suffixed, line) or re.match(label, line) for line in self._uses(key))

    def values_in(self, template: str) -> set[str]:
        """Returns the keys of the values that a piece of a template uses, itself or through one `include`."""
        for name in re.findall(r'\b(?:include|template)\s+"([^"]+)"', template):
            body = re.search(rf'(?s)\bdefine\s+"{re.escape(name)}"(.*?)(\bdefine\s+"|\Z)', self.templates)
            template += body[1] if body else ""
        return set(re.findall(r"\.Values\.([\w.]+)", template))


def read_chart(folder: Path) -> Chart | None:
    """Returns the chart that a folder holds, if it holds one with templates."""
    description = folder / "Chart.yaml"
    if not description.is_file() or not (folder / "templates").is_dir():
        return None
    roots = parse_yaml(LocatedText.of_file(str(description), read_text(description, errors="replace")))
    files = sorted(
        each for each in (folder / "templates").rglob("*") if each.suffix in (".yaml", ".yml", ".tpl")
    )
    return Chart(
        folder=folder,
        app_version="".join(root.string("appVersion") for root in roots[:1]),
        templates="\n".join(read_text(each, errors="replace") for each in files if each.is_file()),
        has_dependencies=any(root.get("dependencies") for root in roots) or any(folder.glob("charts/*")),
    )
