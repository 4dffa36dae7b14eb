"""How an image is laid out."""

from builder.spec.fields import RequirementText, Table


class Cache(Table):
    variables: dict[str, str]
    """Environment variables, each with its folder under the cache mount."""


class Image(Table):
    venv: str = "/opt/venv"
    """The venv's path. It is part of some caches' keys, so it must not move."""
    cache_mount: str = "/root/.cache"
    """The one folder that every run-time cache lies under."""
    installer: RequirementText = "uv"
    """The installer inside the build. It is locked for every build platform, and not installed."""
    caches: dict[str, Cache] = {}
