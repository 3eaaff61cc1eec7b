"""The first real cause in any job's log, in one pass and constant memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import structs

from health import signatures
from health.diagnosis import make_fault
from health.faults import Fault
from health.signatures import CHECKLIST, Sign, Weight

CHUNK = 2**22
_LONGEST_LINE = 2**16
_HITS_A_CHUNK = 200
"""Of each anchor, so that a flood of one message costs no more time than a quiet log."""
_MOST_REMEMBERED = 4096
_CONTEXT = 2**13
_NEAR = 2**15
_PROGRESS = re.compile(rb"\b(?:perf|rollout|step) (\d+): \{|rollout (\d+)  reward|Training at step (\d+) finished")
_PROGRESS_ANCHORS = (b": {", b"  reward", b" finished.")
_PING = re.compile(r"health|heartbeat|\bping|/metrics|/get_(server|model)_info|#new-token: 1\b", re.IGNORECASE)
_IN_A_REWARD = re.compile(r'File "[^"]*(rm_hub|reward)[^"/]*/?\w*\.py"|, in \w*(reward|_rm\b|compute_score)')
_SOURCE = re.compile(r"\(([\w.]+) pid=\d+[^)]*\)")
_NO_DIGITS = bytes(range(48, 58))


@dataclass
class _Found:
    sign: Sign
    evidence: str
    source: str
    at: int
    last_at: int
    progress: int
    """How many steps the job had made when it was last seen."""


class LogReader:
    def __init__(self) -> None:
        self._pending, self._before, self._offset = bytearray(), b"", 0
        self._seen: dict[bytes, list[_Found]] = {}
        self._found: dict[str, _Found] = {}
        self._survived: _Found | None = None
        self._progress, self._step = 0, b""
        self._in_constructor = False

    def feed(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= 2 * CHUNK:  # The last of a log is kept back, to be read without any limit.
            end = self._pending.rfind(b"\n", 0, len(self._pending) - CHUNK // 16) + 1
            self._scan(end or len(self._pending), _HITS_A_CHUNK)

    def cause(self) -> tuple[Fault, Weight] | None:
        """What ended the job, if the log shows anything. Errors that it lived through do not count."""
        while self._pending:
            small = len(self._pending) <= CHUNK // 4
            end = 0 if small else self._pending.rfind(b"\n", 0, len(self._pending) - CHUNK // 16) + 1
            self._scan(end or len(self._pending), _HITS_A_CHUNK if end else CHUNK)
        self._forget_survived()
        if not (found := list(self._found.values())):
            return None
        # An exception that was logged long before the end, and that the job went on from, did not end it.
        grave = [each for each in found if each.sign.weight <= Weight.VICTIM]
        live = [each for each in found if not each.sign.is_exception or self._mattered(each, grave)]
        first = min(live, key=lambda each: (each.sign.weight, each.at))
        if "Aborted" in first.sign.text or "SIGABRT" in first.sign.text or re.search(r"code\s*:? ?-6", first.sign.text):
            first = next((each for each in live if each.sign.rule.kind == "hang" and each.at < first.at), first)
        return self._fault(first), first.sign.weight

    def verdict(self) -> Fault:
        if found := self.cause():
            return found[0]
        tail = self.tail().splitlines()
        if len(tail) >= 3 and all(map(_PING.search, tail[-3:])):
            cause = "The log shows no error, and ends in health checks alone: the job seems to have stalled"
            advice = "While it hangs, run `py-spy dump` on the driver and on each actor, to see who waits for whom."
            return make_fault("hang", cause, "\n".join(tail), advice)
        if self._survived:
            fault = self._fault(self._survived)
            return structs.replace(fault, cause=f"{fault.cause} (the job went on, and no later error is in the log)")
        advice = f"If the job is alive and silent, run `py-spy dump` on its processes. {CHECKLIST}"
        return make_fault("unknown", "The log does not show the cause", "\n".join(tail), advice)

    def tail(self) -> str:
        lines = self._lines((self._before + self._pending[-_CONTEXT:])[-_CONTEXT:])
        return "\n".join([line[:400] for line in lines if line.strip()][-12:])

    def _scan(self, end: int, most: int) -> None:
        chunk = bytes(self._pending[:end]).replace(b"\r", b"\n")
        del self._pending[:end]
        starts = {start for anchor in signatures.ANCHORS for start in _line_starts(chunk, anchor, most)}
        steps = {start for anchor in _PROGRESS_ANCHORS for start in _line_starts(chunk, anchor, most)}
        for start in sorted(starts | steps):
            stop = chunk.find(b"\n", start)
            line = chunk[start : min(len(chunk) if stop < 0 else stop, start + _LONGEST_LINE)]
            if start in steps and (step := _PROGRESS.search(line, 0, 400)) and step[step.lastindex or 0] != self._step:
                self._progress, self._step = self._progress + 1, step[step.lastindex or 0]
                self._forget_survived()
            if start in starts:
                self._note(line, chunk, start)
        self._before, self._offset = (self._before + chunk[-_CONTEXT:])[-_CONTEXT:], self._offset + len(chunk)

    def _note(self, line: bytes, chunk: bytes, start: int) -> None:
        at, key = self._offset + start, _likeness(line)
        known = self._seen.get(key)
        if known is None or any(self._found.get(each.sign.text) is not each for each in known):
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            known = self._seen[key] = list(self._read(line, chunk, start))
        for each in known:
            each.last_at, each.progress = at, self._progress

    def _read(self, line: bytes, chunk: bytes, start: int) -> Iterator[_Found]:
        parts = signatures.unfold(line.decode(errors="replace"))
        for place, part in enumerate(parts):
            self._in_constructor |= "raised in its creation task" in part
            if (sign := signatures.read(part[:2000])) is None:
                continue
            if sign.text not in self._found:
                if len(self._found) >= _MOST_REMEMBERED:
                    del self._found[max(self._found.values(), key=lambda each: (each.sign.weight, -each.at)).sign.text]
                before = self._lines((self._before + chunk[max(0, start - _CONTEXT) : start])[-_CONTEXT:])
                source, at = _SOURCE.search(parts[0]), self._offset + start + place
                evidence = _evidence([*before, *parts[: place + 1]], source[0] if source and not place else None)
                self._found[sign.text] = _Found(sign, evidence, source[1] if source else "", at, at, self._progress)
            yield self._found[sign.text]

    def _forget_survived(self) -> None:
        """In an async job, one more step may end after the error that dooms it."""
        for text, each in list(self._found.items()):
            if self._progress - each.progress >= 2:
                del self._found[text]
                if each.sign.weight != Weight.VICTIM and (not self._survived or each.at > self._survived.at + _NEAR):
                    self._survived = each

    def _mattered(self, exception: _Found, found: list[_Found]) -> bool:
        """It was the last thing to go wrong, or the next thing followed it closely."""
        later = [each for each in found if each.at > exception.last_at]
        if not later:
            return True
        next_one = min(later, key=lambda each: each.at)
        close = next_one.at - exception.last_at < _NEAR and next_one.progress == exception.progress
        return close and (not next_one.sign.is_exception or self._mattered(next_one, found[:200]))

    def _fault(self, found: _Found) -> Fault:
        rule, text = found.sign.rule, found.sign.text
        if rule.kind == "unknown" and found.sign.is_exception:
            missing = not self._progress and text.startswith(("FileNotFoundError", "PermissionError"))
            if _IN_A_REWARD.search(found.evidence):
                rule = rule._replace(kind="sample", advice="Mend the reward function, or the row that it failed on.")
            elif missing or self._in_constructor:
                rule = rule._replace(kind="startup", advice="A restart cannot cure this.", retryable=False)
        elif found.sign.weight == Weight.VICTIM:
            text = f"The log does not show the cause, only that another process went away: {text}"
        elif rule.advice == CHECKLIST:
            text = f"A process was killed or lost, and the log does not say why: {text}"
        cause = f"in {found.source}: {text}" if found.source and found.sign.weight != Weight.VICTIM else text
        return make_fault(rule.kind, cause, found.evidence, rule.advice, retryable=rule.retryable)

    @staticmethod
    def _lines(data: bytes) -> list[str]:
        return [part for line in data.decode(errors="replace").splitlines()[-60:] for part in signatures.unfold(line)]


def _line_starts(chunk: bytes, anchor: bytes, most: int) -> Iterator[int]:
    """Of the first lines that hold it, and of the last few."""
    at = 0
    for _ in range(most):
        if (at := chunk.find(anchor, at)) < 0:
            return
        yield chunk.rfind(b"\n", 0, at) + 1
        if (at := chunk.find(b"\n", at)) < 0:
            return
    end = len(chunk)
    for _ in range(most // 10):
        if (last := chunk.rfind(anchor, at, end)) < 0:
            return
        yield (end := chunk.rfind(b"\n", 0, last) + 1)


def _likeness(line: bytes) -> bytes:
    """Lines that differ only in times, pids and sizes are the same error. An exit code matters."""
    return (line if b"code" in line or b" 50" in line else line.translate(None, _NO_DIGITS))[-1000:]


def _evidence(lines: list[str], source: str | None) -> str:
    """The last line, with its own process's traceback or with a few lines before it."""
    own = [line.rstrip()[:400] for line in lines if line.strip() and (source is None or source in line)]
    starts = [place for place, line in enumerate(own) if "Traceback (most recent" in line or "ray::" in line]
    return "\n".join(own[starts[-1] if starts and len(own) - starts[-1] < 60 else -4 :])
