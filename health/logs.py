"""The first real cause in any job's log, in one pass and constant memory."""

import bisect
import re
from dataclasses import dataclass

from msgspec import structs

from health import signatures
from health.diagnosis import make_fault
from health.faults import Fault
from health.sieve import Sieve
from health.signatures import CHECKLIST, Sign, Weight

CHUNK = 2**22
_LONGEST_LINE = 2**16
_HITS_A_CHUNK, _STEPS_A_CHUNK = 1000, 100
_MOST_REMEMBERED = 4096
_CONTEXT = 2**13
_NEAR = 2**15
_LATE_STEPS = 8
_PROGRESS = re.compile(rb"\b(?:perf|rollout|step) (\d+): \{|rollout (\d+)  reward|Training at step (\d+) finished")
_PROGRESS_ANCHORS = (": {", "  reward", " finished.")
_FOLDED = re.compile(rb'Traceback \(most recent call last\):[^\n]{0,400}File "[^\n]*')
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
        self._seen: dict[bytes, _Found | None] = {}
        self._found: dict[str, _Found] = {}
        self._survived: _Found | None = None
        self._progress, self._step = 0, b""
        self._in_constructor = False
        self._stepper = ""
        """The actor that reported the last step, if one did."""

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
            self._scan(end or len(self._pending), _HITS_A_CHUNK if end else None)
        self._forget_survived()
        if not (found := list(self._found.values())):
            return None
        live = _mattering(found)
        first = min(live, key=lambda each: (each.sign.weight, each.at))
        first = _last_words(first, live) or first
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
        lines = _lines((self._before + _unfolded(bytes(self._pending[-_CONTEXT:])))[-_CONTEXT:])
        return "\n".join([line[:400] for line in lines if line.strip()][-12:])

    def _scan(self, end: int, most: int | None) -> None:
        chunk = _unfolded(bytes(self._pending[:end]))
        del self._pending[:end]
        sieve = Sieve(chunk, signatures.ANCHORS + _PROGRESS_ANCHORS)
        starts, steps = (
            sieve.starts(signatures.ANCHORS, most, alike=False),
            sieve.starts(_PROGRESS_ANCHORS, most and _STEPS_A_CHUNK),
        )
        for start in sorted(starts | steps):
            stop = chunk.find(b"\n", start)
            line = chunk[start : min(len(chunk) if stop < 0 else stop, start + _LONGEST_LINE)]
            if start in steps and (step := _PROGRESS.search(line, 0, 400)) and step[step.lastindex or 0] != self._step:
                self._progress, self._step = self._progress + 1, step[step.lastindex or 0]
                self._stepper = _source(signatures.plain(line[: step.start()]))
                self._forget_survived()
            if start in starts:
                self._note(line, chunk, start)
        self._before, self._offset = (self._before + chunk[-_CONTEXT:])[-_CONTEXT:], self._offset + len(chunk)

    def _note(self, line: bytes, chunk: bytes, start: int) -> None:
        known = self._seen.get(key := _likeness(line))
        if key not in self._seen or (known and self._found.get(known.sign.text) is not known):
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            known = self._seen[key] = self._read(signatures.plain(line), chunk, start)
        if known:
            known.last_at, known.progress = self._offset + start, self._progress

    def _read(self, line: str, chunk: bytes, start: int) -> _Found | None:
        self._in_constructor |= "raised in its creation task" in line
        if (sign := signatures.read(line[:2000])) is None:
            return None
        if sign.text not in self._found:
            if len(self._found) >= _MOST_REMEMBERED:
                del self._found[max(self._found.values(), key=lambda each: (each.sign.weight, -each.at)).sign.text]
            before = _lines((self._before + chunk[max(0, start - _CONTEXT) : start])[-_CONTEXT:])
            source, at = _source(line), self._offset + start
            self._found[sign.text] = _Found(sign, _evidence([*before, line], source), source, at, at, self._progress)
        return self._found[sign.text]

    def _forget_survived(self) -> None:
        """In an async job, one more step may end after the error that dooms it.

        Ray relays an actor's steps late: after the driver's lines, and even after that actor's own last words.
        """
        for text, each in list(self._found.items()):
            late = not each.source or (each.source == self._stepper and each.sign.rule.kind == "crash")
            if self._progress - each.progress >= (_LATE_STEPS if self._stepper and late else 2):
                del self._found[text]
                if each.sign.weight != Weight.VICTIM and (not self._survived or each.at > self._survived.at + _NEAR):
                    self._survived = each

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
        cause = f"{found.source} {text}" if found.source and found.sign.weight != Weight.VICTIM else text
        return make_fault(rule.kind, cause, found.evidence, rule.advice, retryable=rule.retryable)


def _mattering(found: list[_Found]) -> list[_Found]:
    """Without exceptions that the job went on from: those that no later trouble followed closely."""
    ordered = sorted((each for each in found if each.sign.weight <= Weight.VICTIM), key=lambda each: each.at)
    starts, spent = [each.at for each in ordered], set[int]()
    for each in reversed(ordered):
        if each.sign.is_exception and (place := bisect.bisect(starts, each.last_at)) < len(ordered):
            after = ordered[place]
            if after.at - each.last_at >= _NEAR or after.progress > each.progress + 1 or after.at in spent:
                spent.add(each.at)
    return [each for each in found if each.at not in spent]


def _last_words(death: _Found, found: list[_Found]) -> _Found | None:
    """Those of the worker whose death Ray reports. They, and the notice that has its pid, may be relayed later."""
    if not re.search("Worker (PID|exit type):", death.sign.text):
        return None
    pids = (match[1] for each in (death, *found) if (match := re.search(r"Worker PID: (\d+)", each.sign.text)))
    own = re.compile(rf"pid={next(pids, 0)}\b")
    return next((each for each in found if own.search(each.source) and each.sign.weight <= Weight.ERROR), None)


def _unfolded(chunk: bytes) -> bytes:
    chunk = chunk.replace(b"\r", b"\n")
    for mark, spelt in ((b"\\", b"\\n"), (b"#", b"#012")):  # One byte is much quicker to look for.
        chunk = chunk.replace(spelt, b"\n".rjust(len(spelt))) if mark in chunk else chunk
    parts, done = list[bytes](), 0
    for folded in _FOLDED.finditer(chunk):
        parts += chunk[done : folded.start()], signatures.unfold(folded[0])
        done = folded.end()
    return b"".join([*parts, chunk[done:]]) if parts else chunk


def _lines(data: bytes) -> list[str]:
    return [signatures.plain(line) for line in data.split(b"\n") if line.strip()][-120:]


def _source(line: str) -> str:
    return found[0] if (found := _SOURCE.search(line)) else ""


def _likeness(line: bytes) -> bytes:
    """Lines that differ only in times, pids and sizes are the same error. An exit code matters."""
    return (line if b"code" in line or b" 50" in line else line.translate(None, _NO_DIGITS))[-1000:]


def _evidence(lines: list[str], source: str) -> str:
    """The last line, with its own process's traceback or with a few lines before it."""
    own = [line.rstrip()[:400] for line in lines if line.strip() and source in line]
    starts = [place for place, line in enumerate(own) if "Traceback (most recent" in line or "ray::" in line]
    return "\n".join(own[starts[-1] if starts and len(own) - starts[-1] < 60 else -4 :])
