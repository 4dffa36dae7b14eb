"""The build caches of --cache-from and --cache-to, in buildx's syntax."""

import csv
import io

from builder.build.options import BuildOptions
from builder.engine.engine import Engine
from builder.engine.network import refuses_connection, sees_loopback
from builder.errors import BadInput, EngineError
from builder.registry.reference import Reference

# The attribute that tells two caches of one backend apart, and its default.
_NAMED_BY = {"local": ("tag", "latest"), "gha": ("scope", "buildkit")}
_NAMED_BY |= dict.fromkeys(("s3", "azblob"), ("name", "buildkit"))


def require_usable(engine: Engine, options: BuildOptions) -> None:
    """Raises for a cache that the builder cannot use. BuildKit would say so only after the build."""
    for text in (*options.cache_to, *options.cache_from):
        cache, builder = _attributes(text), engine.builder(options.builder)
        if builder.classic and text in options.cache_to and cache["type"] != "inline":
            raise EngineError(
                "the builder of a classic image store cannot export a build cache",
                ways_out=[
                    "run `docker buildx create --use`, which makes a `docker-container` builder",
                    "turn on Docker's containerd image store",
                ],
            )
        place = Reference.parse(cache.get("ref", "")) if cache["type"] == "registry" else None
        if not place or not place.is_loopback or sees_loopback(engine, options.builder):
            continue
        if refuses_connection(engine, options.builder, place.registry):
            raise BadInput(
                f"the builder {builder.name} cannot reach the build cache {place} on this machine",
                ways_out=[
                    "name the registry by an address that the builder can reach",
                    "create a `docker-container` builder on this machine with `--driver-opt network=host`",
                    "use a folder, as in type=local,dest=DIR and type=local,src=DIR",
                ],
            )


def beside(caches: tuple[str, ...], suffix: str) -> tuple[str, ...]:
    """Returns a second cache in the same place as each, since an export replaces all that a cache held."""
    if not suffix:
        return caches
    found = []
    for cache in map(_attributes, caches):
        if cache["type"] == "registry":
            place = Reference.parse(cache["ref"])
            cache["ref"] = str(place.tagged(f"{(place.tag or 'latest')[: 127 - len(suffix)]}-{suffix}"))
        elif cache["type"] in _NAMED_BY:
            key, default = _NAMED_BY[cache["type"]]
            cache[key] = f"{cache.get(key, default)}-{suffix}"
        else:
            continue
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(f"{key}={value}" for key, value in cache.items())
        found.append(line.getvalue())
    return tuple(found)


def _attributes(text: str) -> dict[str, str]:
    if "=" not in text:
        return {"type": "registry", "ref": text}
    found = {key.lower(): value for key, _, value in (f.partition("=") for f in next(csv.reader([text])))}
    if "type" not in found:
        raise BadInput("a build cache has no type", ways_out=["write type=registry,ref=NAME or the like"])
    return found
