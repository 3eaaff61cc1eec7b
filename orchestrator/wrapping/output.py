"""A job's output: passed through as it comes, without secrets, and kept, and read."""

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable
from pathlib import Path

from health.logs import LogReader
from health.text import redact, secrets
from workers.records import write_all

_LONGEST_LINE = 2**20
_PARTIAL_AFTER = 0.3


class Output:
    def __init__(self, log: Path, on_lines: Callable[[list[str]], None]) -> None:
        """`on_lines` is called from other threads, one at a time."""
        self.reader, self._on_lines, self._secrets = LogReader(), on_lines, secrets()
        self._log, self._lock = log.open("ab", buffering=0), threading.Lock()
        pipes = [os.pipe() for _ in range(2)]
        self.sinks = [sink for _, sink in pipes]
        self._threads = [
            threading.Thread(target=self._pump, args=(source, stream), daemon=True)
            for stream, (source, _) in enumerate(pipes, 1)
        ]
        for thread in self._threads:
            thread.start()

    def handed_over(self) -> None:
        while self.sinks:
            os.close(self.sinks.pop())

    def finish(self) -> None:
        """Once the job has gone."""
        for thread in self._threads:
            thread.join(5)
        with self._lock:
            self._log.close()

    def _pump(self, source: int, stream: int) -> None:
        pending, unended, poll = b"", "", select.poll()
        poll.register(source, select.POLLIN)
        with open(source, "rb", buffering=0):
            while True:
                quiet = bool(pending) and not poll.poll(1000 * _PARTIAL_AFTER)
                data = b"" if quiet else os.read(source, 2**16)
                pending += data
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                if quiet or len(pending) > _LONGEST_LINE:
                    end = len(pending) - self._doubtful(pending)
                elif not data:
                    end = len(pending)
                if end:
                    unended, pending = self._pass(pending[:end], stream, unended), pending[end:]
                if not data and not quiet:
                    self._pass(b"", stream, f"{unended}\n")
                    return

    def _doubtful(self, pending: bytes) -> int:
        """How many of its last bytes may begin a secret, or a character."""
        starts = (os.fsencode(secret)[:length] for secret in self._secrets for length in range(1, len(secret)))
        character = re.search(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z", pending[-3:])
        return max([len(character[0]) if character else 0, *(len(s) for s in starts if pending.endswith(s))])

    def _pass(self, data: bytes, stream: int, unended: str) -> str:
        """Returns what there is of a line that has not ended."""
        clean = (text := redact(data.decode(errors="replace"), self._secrets)).encode()
        *lines, unended = (unended + text).replace("\r", "\n").split("\n")
        with self._lock:
            if not self._log.closed:
                with contextlib.suppress(OSError):
                    write_all(self._log.fileno(), clean)
                self.reader.feed("".join(f"{line}\n" for line in lines).encode())
                self._on_lines(lines)
        with contextlib.suppress(OSError):
            write_all(stream, clean)
        return unended[:_LONGEST_LINE]
