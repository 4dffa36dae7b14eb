"""Runs each fetch once, and in the background before the solver needs it."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedIterator(Generic[T]):
    """An iterator that any thread can walk from its start. Each item is made once, when first reached."""

    def __init__(self, source: Iterator[T]) -> None:
        self._source = source
        self._items: list[T] = []
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[T]:
        for position in count():
            if position == len(self._items):
                self._advance()
                if position == len(self._items):
                    return
            yield self._items[position]

    def _advance(self) -> None:
        """Fetches one more item. A failure is raised on every later call, so it never looks like the end."""
        with self._lock:
            try:
                self._items += islice(self._source, 1)
            except BaseException as error:
                self._failure = error
            if self._failure:
                raise self._failure


class Prefetcher:
    """Runs fetches in background threads. They are daemons, so a stalled server cannot delay an exit."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._tasks: queue.PriorityQueue[tuple[bool, int, Callable[[], object] | None]] = (
            queue.PriorityQueue()
        )
        self._numbers = count()
        self._open = False

    def __enter__(self) -> "Prefetcher":
        self._open = True
        for _ in range(self._threads):
            threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False
        for _thread in range(self._threads):
            self._tasks.put((False, next(self._numbers), None))

    def start(self, task: Callable[[], object], *, urgent: bool = False) -> None:
        if self._open:
            self._tasks.put((not urgent, next(self._numbers), task))

    def _work(self) -> None:
        while (task := self._tasks.get()[2]) and self._open:
            # The OncePerKey keeps a failure or an interrupt, and raises it if the result is ever needed.
            with contextlib.suppress(BaseException):
                task()
