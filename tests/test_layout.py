"""Imports point one way, as docs/architecture.md lists them."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "builder"
TOP_DOWN = [
    {"__main__"},
    {"cli", "api"},
    {"release"},
    {"tickets", "adopt"},
    {"bump"},
    {"deploy"},
    {"build"},
    {"checks"},
    {"surface"},
    {"inventory"},
    {"dockerfile"},
    {"resolve", "layers"},
    {"images"},
    {"host"},
    {"engine"},
    {"registry"},
    {"index"},
    {"spec", "binary"},
    {"http"},
    {"cache", "proxies"},
    {"address", "files", "findings", "owned", "progress"},
    {"errors", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(TOP_DOWN) for name in names}


def test_no_import_points_upwards_or_sideways():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("builder."):
                other = node.module.split(".")[1]
                if other != own and LEVEL[other] <= LEVEL[own]:
                    wrong.append(f"{path.relative_to(PACKAGE)} imports {node.module}")
    assert wrong == []
