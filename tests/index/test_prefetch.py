from concurrent.futures import ThreadPoolExecutor

import pytest

from builder.index import prefetch


def test_a_burst_of_connections_asks_the_name_server_once_and_a_later_one_asks_again(monkeypatch):
    asked, now = [], [100.2]
    monkeypatch.setattr(prefetch.time, "monotonic", lambda: now[0])

    def look_up(host, port=0):
        asked.append(host)
        if len(asked) == 3:
            raise OSError("temporary failure")
        return [(host, port)]

    shared = prefetch.once_a_second(look_up)
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(shared, ["index"] * 32)) == [[("index", 0)]] * 32
    assert shared("index", port=443) == [("index", 443)]
    with pytest.raises(OSError, match="temporary"):
        shared("files")
    now[0] += 1
    assert shared("files") == [("files", 0)]
    assert asked == ["index", "index", "files", "files"]
