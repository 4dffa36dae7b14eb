"""Made-up advisories in OSV's format."""

import datetime
import json


def advisory(folder, name, package, fixed=None, *, introduced="0", ecosystem="PyPI", age=0, aliases=()):
    events = [{"introduced": introduced}, *([{"fixed": fixed}] if fixed else [])]
    affected = {
        "package": {"ecosystem": ecosystem, "name": package},
        "ranges": [{"type": "ECOSYSTEM", "events": events}],
    }
    modified = f"{datetime.date.today() - datetime.timedelta(age)}T00:00:00Z"
    data = {
        "id": name,
        "modified": modified,
        "aliases": list(aliases),
        "summary": "bad",
        "affected": [affected],
    }
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(data))
    return data
