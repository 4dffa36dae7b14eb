"""A project's own steps, which run in order on top of the installed stack."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from builder.spec.fields import Globs, Name, OneOrMore, Table, matching
from builder.spec.rules import Scope

ProjectPath = Annotated[str, matching(r"^[^\x00-\x1f]+$", "a path in the project, such as files/motd")]
User = Annotated[
    str,
    matching(r"^\w[\w.-]*(:\w[\w.-]*)?$", "a user such as 1000, 1000:1000 or nobody"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
SecretName = Annotated[str, matching(r"^[A-Za-z_][A-Za-z0-9_.-]*$", "a secret's name, such as HF_TOKEN")]


class CopyStep(Table):
    from_: ProjectPath
    """A file or folder, relative to the project. A folder's content is copied."""
    to: Annotated[str, matching(r"^/[^\x00-\x1f]*$", "an absolute path")]
    """A file goes into it if it ends with a slash or is a folder."""
    mode: Annotated[str, matching(r"^[0-7]{3,4}$", 'an octal mode in quotes, such as "755"')] | None = None
    """For every copied file. By default 755 if it is executable, and otherwise 644."""
    owner: User | None = None
    """By default root."""


class PatchStep(Table):
    package: Name
    file: ProjectPath
    """A unified diff, relative to the project."""
    exclude: Globs = ()
    """Files in the diff to leave out, such as tests that the wheel does not hold."""


class Step(Table):
    name: str = ""
    """For messages, and for [remove] in a project that extends this one."""
    copy_: CopyStep | None = None
    run: Annotated[str, matching(r"^[^\x00]*[^\x00\s][^\x00]*$", "a script")] | None = None
    """A script for `sh -e`, or for the program in its #! line. It runs as root."""
    patch: PatchStep | None = None
    secrets: OneOrMore[SecretName] = ()
    """For `run`. Each is the file /run/secrets/NAME and the variable NAME, for this step alone."""
    when: Scope = Field(default_factory=Scope)
    """The targets that have this step. By default, all."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(each is not None for each in (self.copy_, self.run, self.patch)) != 1:
            raise ValueError("a step takes exactly one of `copy`, `run` and `patch`")
        if self.secrets and not self.run:
            raise ValueError("only a `run` step takes secrets")
        return self
