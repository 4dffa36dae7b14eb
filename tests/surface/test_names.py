import pytest

from builder.surface.names import Names
from builder.surface.source import Source

FILES = {
    "toy/__init__.py": "from .core import Engine as Motor\nfrom . import core",
    "toy/core.py": """
from typing import TYPE_CHECKING
from elsewhere import Parent
if TYPE_CHECKING:
    from toy.lazy import Hinted
try:
    def start(model, *, port=1): ...
except ImportError:
    fallback = 1
class Base:
    def __init__(self, size): self.size = size
class Engine(Base):
    def run(self, **options): ...
class Child(Parent): ...
""",
    "toy/space/shim.py": "from toy.core import *",
    "toy/lazy.py": "def __getattr__(name): ...",
    "toy/_native.abi3.so": "",
}
NAMES = Names(Source("toy 1", "", FILES.keys, lambda path: FILES[path].encode()))


@pytest.mark.parametrize(
    ("module", "name", "answer"),
    [
        ("toy.space", "", True),
        ("toy.gone", "", False),
        ("other", "", None),
        ("toy", "core", True),
        ("toy", "Motor.run", True),
        ("toy", "Motor.size", True),
        ("toy", "Motor.stop", False),
        ("toy.core", "fallback", True),
        ("toy.core", "Hinted", False),
        ("toy.core", "Child.anything", None),
        ("toy.space", "shim", True),
        ("toy.space.shim", "start", True),
        ("toy.space.shim", "stop", False),
        ("toy.lazy", "anything", None),
        ("toy._native", "anything", None),
    ],
)
def test_what_a_package_has(module, name, answer):
    assert NAMES.has(module, name) is answer


@pytest.mark.parametrize(
    ("name", "keyword", "answer"),
    [
        ("start", "port", True),
        ("start", "host", False),
        ("Engine", "size", True),
        ("Engine", "colour", False),
        ("Engine.run", "colour", None),
    ],
)
def test_what_a_function_takes(name, keyword, answer):
    assert NAMES.takes("toy.core", name, keyword) is answer
