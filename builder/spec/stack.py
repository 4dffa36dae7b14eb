"""What goes into an image: the stack, its releases, features and indexes."""

from datetime import datetime
from typing import Literal, Self

from pydantic import AwareDatetime, PrivateAttr, model_validator

from builder.address import Address, url_or_folder
from builder.errors import BadInput
from builder.spec.fields import (
    Arch,
    Id,
    Minor,
    Name,
    NameGlob,
    OneOrMore,
    References,
    Requirements,
    Sha256,
    Table,
    VersionText,
)
from builder.spec.image import Additions
from builder.spec.rules import Scope

MAIN_INDEX = "pypi"
SUPPLIED = "supplied"
GIT = "git"
DIRECT = "direct-url"
NO_INDEX = (SUPPLIED, GIT, DIRECT)
"""What a lock has in place of an index's name: for --wheel and --source, a commit, and a URL or path."""


class AsFound(Table):
    """Makes the stack a copy of an existing environment. Its roots are locked even where they conflict."""

    complete: bool = False
    """Whether the roots are the whole environment, so that no dependency is added."""
    as_of: datetime | None = None
    """Packages that the roots leave open are no newer than this."""
    hashes: dict[Name, Sha256] = {}
    """For packages with several builds of one version, the one to take."""


class Unsettled(Table):
    """Something that `init --from` could not carry over. Nothing is solved until it is settled or deleted."""

    what: str
    why: str
    package: Name | None = None
    """It is settled in a run that gets this package from --wheel or --source."""
    optional: bool = False
    """Whether the image may lack that package, so that only an index's package of that name is refused."""
    variable: str | None = None
    """It is settled while this environment variable is set."""


class Stack(Table):
    name: Name
    """The image's name, and the package whose version a release number is."""
    release: VersionText
    """The default release."""
    cuda: Minor
    """The default CUDA version."""
    cuda_by_arch: dict[Arch, Minor] = {}
    """The architectures that have another default."""
    base: Id
    """The default base."""
    requires: References
    """The roots of the graph. {release} stands for the release number."""
    core: OneOrMore[Name] = ()
    """Packages that the roots must bring. A lock without one of them is refused."""
    as_of: AwareDatetime | None = None
    """Files that were uploaded after this moment are passed over."""
    as_found: AsFound | None = None
    unsettled: tuple[Unsettled, ...] = ()

    def cuda_on(self, arch: Arch) -> str:
        return self.cuda_by_arch.get(arch, self.cuda)


class Component(Table):
    """A part of the GPU stack. Reports list components in the order of their declaration."""

    packages: OneOrMore[Name]
    """Every name that it goes by."""
    imports: OneOrMore[str] = ()
    """Modules that must import when one of those packages is installed."""
    needs_cuda: bool = False
    """Whether a build with no CUDA in it is refused."""
    before: Id | None = None
    """An inherited component that this one goes in front of. By default it goes last."""


class Feature(Additions):
    description: str
    requires: References = ()
    includes: OneOrMore[Id] = ()
    """Other features that come with it."""
    bakes: bool = False
    """Whether the kernels under [smoke.baked] are compiled into the image, for the target's GPU."""


class Index(Table):
    url: str
    """A simple index or a folder of wheels. {cuda} stands for a tag such as cu130."""
    packages: OneOrMore[NameGlob]
    """The only packages ever taken from it. * stands for any text."""
    fallback: bool = False
    """Ask it after the main index has nothing that fits. Otherwise it is these packages' only index."""
    strategy: Literal["first-index", "unsafe-first-match", "unsafe-best-match"] | None = None
    """Ask it before the main index, and combine the two as this index strategy of uv does."""
    when: Scope = Scope()
    before: Id | None = None
    """An inherited index that this one goes in front of. By default it goes last."""
    _address: Address | None = PrivateAttr(None)

    @property
    def address(self) -> Address | None:
        """The URL with the credentials that were written in it, which `url` lacks. None for a folder."""
        return self._address

    @property
    def serves(self) -> tuple[object, ...]:
        """The settings that can change a solution."""
        return self.packages, self.fallback, *([self.strategy] if self.strategy else [])

    def borrow_credentials(self, other: "Index") -> None:
        """Uses the credentials that were written in `other`, if that has the same URL."""
        if other.url == self.url:
            self._address = other.address

    @model_validator(mode="after")
    def _take_out_credentials(self) -> Self:
        try:
            location = self._address or url_or_folder(self.url, "its url")
        except BadInput as error:
            raise ValueError("; ".join([error.message, *error.ways_out])) from None
        self._address = location if isinstance(location, Address) else None
        object.__setattr__(self, "url", str(location))
        return self


class MatrixEntry(Table):
    arch: OneOrMore[Arch]
    cuda: Minor
    gpu: Id | None = None
    """No GPU in particular, if left out."""


class Release(Table):
    cuda: OneOrMore[Minor] = ()
    """The CUDA versions that it was published for. A bare `--cuda 12` takes the first of that major."""
    versions: Requirements = ()
    """Versions that its metadata leaves open. A rule's pin on the same package takes precedence."""
    matrix: tuple[MatrixEntry, ...] = ()
    """The targets whose locks are committed."""
