"""How hosted registries refuse a write. A `StandIn` is the `intercept` of a `Front`."""

import json
import threading

from builder.registry.client import Registry
from builder.registry.reference import Reference

# Each has the status and code for a tag that exists, and whether it refuses the tag's own value too.
ECR = (400, "TAG_INVALID", False)
GITLAB = (401, "IMMUTABLE_TAG", True)
HARBOR = (412, "PRECONDITION", True)


def refuse(request, status, code):
    return request.answer(status, json.dumps({"errors": [{"code": code, "message": "refused"}]}).encode())


class StandIn:
    def __init__(self, immutable=None, *, knows_our_types=True):
        self.immutable, self.knows_our_types = immutable, knows_our_types
        self.refused = []  # the tags
        self._writing = threading.Lock()

    def __call__(self, request, answer_with=None):
        name, _, version = request.path.removeprefix("/v2/").partition("/manifests/")
        if request.command != "PUT" or not version:
            return False
        kind = json.loads(request.body).get("artifactType", "application/vnd.oci.")
        if not (self.knows_our_types or kind.startswith("application/vnd.oci.")):
            return refuse(request, 400, "MANIFEST_INVALID")
        if ":" in version or not self.immutable:
            return False
        status, code, even_the_same = self.immutable
        with self._writing:
            now = Registry().find(Reference.parse(f"{request.server.front.behind}/{name}:{version}"))
            if now and (even_the_same or now.raw != request.body):
                self.refused.append(version)
                return refuse(request, status, code)
            answer = request.fetch()
        return request.answer(answer_with) if answer_with else request.answer(*answer)
