"""The one classifier: exceptions, exit statuses and stderr in; a kind, a cause and advice out."""

import re
import signal
import traceback
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from health.faults import Fault, FaultError, Kind
from health.text import redact

_EVIDENCE_LINES = 30
_EVIDENCE_BYTES = 4000
_CAUSE_LENGTH = 400
TAIL_BYTES = 4 * _EVIDENCE_BYTES


class Rule(NamedTuple):
    kind: Kind
    pattern: str
    advice: str
    retryable: bool = True


# In order of rank: a cause comes before the errors that it brings about elsewhere.
RULES = (
    Rule(
        "hardware",
        r"uncorrectable (ECC|NVLink) error|\bXid\b.{0,40}\d|GPU has fallen off the bus|cudaErrorECCUncorrectable",
        "Take the node out of service, and look at `nvidia-smi -q` and `dmesg` there.",
    ),
    Rule(
        "disk",
        r"No space left on device|Disk quota exceeded|\[Errno 27\] File too large",
        "Free some room on the disk that holds the run folder, or lower checkpoint.keep.",
    ),
    Rule(
        "disk",
        r"Read-only file system",
        "Make the run folder writable on every node.",
        retryable=False,
    ),
    Rule(
        "memory",
        r"out of memory|OutOfMemoryError|\bMemoryError\b|(can't|Cannot) allocate memory|std::bad_alloc"
        r"|running low on memory|CUBLAS_STATUS_ALLOC_FAILED|could not create a primitive$"
        r"|Free memory on device .* is less than desired",
        "Lower trainer.max_tokens_per_gpu or engine.max_running_requests, or give the job more memory.",
    ),
    Rule(
        "descriptors",
        r"Too many open files",
        "Raise the hard limit on open files (`ulimit -Hn`), or lower rollout.max_concurrency.",
    ),
    Rule(
        "startup",
        r"^\s*(ModuleNotFoundError|ImportError): ",
        "Install the module for the Python interpreter that this node runs.",
        retryable=False,
    ),
    Rule(
        "connection",
        r"[Aa]ddress already in use|EADDRINUSE",
        "Another program took the port. If this repeats, check the node's range of local ports.",
    ),
    Rule(
        "connection",
        r"Connection (closed by peer|reset|refused)|ConnectError|ConnectTimeout|ConnectionError|ActorUnavailableError"
        r"|Cannot connect to host|(Server|Remote)Disconnected|ReadTimeout"
        r"|\b(429|50[234])\b.{0,30}(Too Many Requests|Bad Gateway|Service Unavailable|Gateway Time)",
        "Check the network between the nodes, and that the other side is up.",
    ),
)

_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
}
_LOG_PREFIX = re.compile(r"^(\([\w-]+ pid=\d+\) )+(ERROR [^\]\n]*\] )?", re.MULTILINE)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)+(\w.*)")
_ECHO = re.compile(r"initialization failed|EngineDeadError|^EOFError|CancelledError|^SystemExit|^KeyboardInterrupt")
_PART_KILLED = re.compile(r"(?:[Ee]xit code:? |Failed core proc\(s\): \{'\w+': )-(\d+)")
_CRASH_ADVICE = "The process's log is in the run folder, under logs/."
_START_ADVICE = "A restart cannot cure this. Fix the cause on that node."


def of_exception(error: BaseException, *, starting: bool = False) -> Fault:
    """Diagnoses an exception, with the whole chain of its causes. One raised by start-up code is not worth a retry."""
    if isinstance(error, FaultError):
        return error.fault
    # Only the messages are matched: a quoted line of source code may mention anything.
    messages = ["".join(traceback.format_exception_only(link)).strip() for link in _chain(error)]
    evidence = "".join(traceback.format_exception(error))
    if known := _match("\n".join(messages), evidence):
        return known
    if starting:
        return make_fault("startup", messages[0], evidence, _START_ADVICE, retryable=False)
    return make_fault("unknown", messages[0], evidence, _CRASH_ADVICE)


def of_exit(status: int | None, stderr: str, *, oom_killed: bool = False, starting: bool = False) -> Fault:
    """Diagnoses a process's end. `status` is its exit code, minus its signal, or None if nobody could read it."""
    if oom_killed:
        advice = next(rule.advice for rule in RULES if rule.kind == "memory")
        return make_fault("memory", "killed by the kernel's OOM killer (SIGKILL)", stderr, advice)
    if status is None:
        status = _signal_in(stderr)
    # What a process printed before an outside signal ended it says nothing about why.
    if status not in (-signal.SIGKILL, -signal.SIGTERM) and (known := _match(_last(stderr), stderr)):
        return known
    if status is None:
        return make_fault("crash", "died without a word, as a process does on SIGKILL", stderr, _CRASH_ADVICE)
    if status < 0:
        return make_fault("crash", f"killed by {_signal_name(-status)}", stderr, _CRASH_ADVICE)
    cause = ": ".join([f"exited with code {status}", *stderr.strip().splitlines()[-1:]])
    if starting:
        return make_fault("startup", cause, stderr, _START_ADVICE, retryable=False)
    return make_fault("crash", cause, stderr, _CRASH_ADVICE)


def of_server_exit(status: int | None, stderr: str, *, oom_killed: bool = False, starting: bool = False) -> Fault:
    """For SGLang and vLLM. When a part of one fails, the others add errors of their own, and it may kill itself."""
    text = _LOG_PREFIX.sub("", stderr)
    if oom_killed or ((status or 0) < 0 and "sigquit" not in text.lower()):
        return of_exit(status, text, oom_killed=oom_killed)
    errors = list(_TRACEBACK.finditer(text))
    code = status if status and status > 0 else 1
    if own := [of_exit(code, error[0], starting=starting) for error in errors if not _ECHO.search(error[1])]:
        root = min(reversed(own), key=lambda fault: {"hardware": 0, "memory": 1, "connection": 3}.get(fault.kind, 2))
        if root.kind in ("hardware", "memory") or not _PART_KILLED.search(text):
            return root
    if part := _PART_KILLED.search(text):
        return make_fault(
            "crash", f"one of its processes was killed by {_signal_name(int(part[1]))}", text, _CRASH_ADVICE
        )
    if errors:
        return make_fault("crash", "one of its processes died without a word, as on SIGKILL", text, _CRASH_ADVICE)
    return of_exit(status, text, starting=starting)


def of_actor_death(said: str, stderr: str, *, born: bool = True) -> Fault:
    """Ray keeps an actor's exit status to itself, so its stderr and Ray's own words have to do."""
    if "OutOfMemoryError" in said or "low on memory" in said:
        return structs.replace(of_exception(MemoryError(said)), cause="killed by Ray's memory monitor")
    if not born and ("creation task" in said or "Traceback" in said):
        return of_exit(1, said, starting=True)
    fault = of_exit(-15 if "SIGTERM" in said + stderr[-300:] else None, stderr)
    cause = "its node was lost" if "node has died" in said or "node was terminated" in said else fault.cause
    return structs.replace(fault, cause=cause, evidence=f"{fault.evidence}\n{of_exit(0, said).evidence}".strip())


def of_hang(what: str, seconds: float, detail: str = "") -> Fault:
    cause = f"{what} for {seconds:g} s{detail}"
    return Fault("hang", cause, advice="The incident names a file with the Python stacks.", silent_for=seconds)


def log_tail(path: Path, start: int = 0, most: int = TAIL_BYTES) -> str:
    """The last of what was written to a log from byte `start` on. A missing log is an empty one."""
    try:
        with path.open("rb") as log:
            log.seek(max(start, path.stat().st_size - most))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    while (link := links[-1].__cause__ or links[-1].__context__) is not None and link not in links:
        links.append(link)
    return links


def _match(text: str, evidence: str) -> Fault | None:
    for rule in RULES:
        for line in text.splitlines():
            if re.search(rule.pattern, line):
                return make_fault(rule.kind, line, evidence, rule.advice, retryable=rule.retryable)
    return None


def _signal_in(stderr: str) -> int | None:
    """The fatal signal that Python's fault handler or Ray's reported."""
    if found := re.search(r"\*\*\* (SIG[A-Z]+) received", stderr):
        return -signal.Signals[found[1]]
    return next((-number for words, number in _FATAL_SIGNALS.items() if f"Fatal Python error: {words}" in stderr), None)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _last(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-_EVIDENCE_LINES:])[-_EVIDENCE_BYTES:]


def make_fault(kind: Kind, cause: str, evidence: str, advice: str, *, retryable: bool = True) -> Fault:
    return Fault(kind, " ".join(redact(cause).split())[:_CAUSE_LENGTH], _last(redact(evidence)), advice, retryable)
