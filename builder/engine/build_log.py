"""Reading BuildKit's plain output: for progress while it runs, and for the cause when it fails."""

import logging
import re
import time
from collections import defaultdict, deque
from pathlib import Path

from builder.engine.engine import Engine
from builder.errors import EngineError, NetworkError
from builder.progress import Bar

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_LINE = re.compile(r"#(\d+) (?:\d+\.\d+ )?(.*)")
_STEP = re.compile(r"\[(?:linux/\S+ )?(\S+) +\d+/\d+\] (RUN|ADD)|exporting to (?!client)")
_WRONG_BYTES = re.compile(r"hash mismatch|do not match the hashes|computed checksum did NOT match", re.I)
_NETWORK = re.compile(
    r"failed to (fetch|download|push|do request)|Could not fetch URL|push access denied", re.I
)


class BuildLog:
    """Logs a line for each step and a sign of life in between, and counts the steps on a progress bar."""

    def __init__(self, bar: Bar) -> None:
        self._bar = bar
        self._finished: set[str] = set()
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._said: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=40))
        self._failed: str | None = None
        self._shown, self._last = time.monotonic(), ""

    def read(self, line: str) -> None:
        self.lines.append(line)
        if not (match := _LINE.fullmatch(line)):
            return
        number, text = match.groups()
        if step := _STEP.match(text):
            if number not in self._names and not step[1]:
                self._show("export", "compressing layers")  # BuildKit says nothing more until it is done.
            self._names.setdefault(number, step[1] or "export")
            self._bar.update(total=len(self._names))
            return
        name = self._names.get(number)
        if name and text.startswith(("CACHED", "DONE ")):
            self._finished.add(number)
        self._bar.update(done=len(self._finished), detail=name)
        if text.startswith("ERROR: ") and not match.string.split()[1][0].isdigit():
            self._failed = self._failed or number
        elif text == "CACHED":
            if name:
                self._show(name, "cached")
        elif text.startswith("DONE "):
            if name:
                self._show(name, f"done in {text.split()[1]}")
        elif text.startswith("unpacking to ") and not text.endswith("done"):
            self._show("export", "unpacking")
        elif text not in ("", "...", "CANCELED"):
            self._said[number].append(text)
            if time.monotonic() - self._shown > _QUIET_SECONDS:
                self._show(name, text.strip()[:90])

    def failure(self, engine: Engine, doing: str, log_file: Path | None) -> Exception:
        """Returns the error for a failed build, with the output of the step that failed."""
        name = self._names.get(self._failed or "")
        said = list(self._said[self._failed]) if self._failed else []
        last = [line for line in self.lines if line.startswith("ERROR")][-1:] or self.lines[-5:]
        # The closing error quotes a failed step's whole script, which says less than the step's output.
        output = "\n".join(said if name and name != "export" and said else [line[-500:] for line in last])
        error = engine.failure(f"{doing} (at {name})" if name else doing, output)
        details = [*error.details, *([f"the whole log is in {log_file}"] if log_file else [])]
        if type(error) is EngineError and not error.ways_out and _WRONG_BYTES.search(output):
            message = f"cannot {doing}: an index served a file that does not have the lock's hash"
            return NetworkError(message, details=details, ways_out=["try again", "use another mirror"])
        kind = NetworkError if type(error) is EngineError and _NETWORK.search(output) else type(error)
        return kind(error.message, details=details, ways_out=error.ways_out)

    def _show(self, name: str | None, text: str) -> None:
        line = f"{name}: {text}" if name else text
        # BuildKit repeats a step's last line when another build shares the step.
        if line != self._last:
            self._shown, self._last = time.monotonic(), line
            log.info("  %s", line)
