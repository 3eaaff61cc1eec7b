"""`diagnose`: the first real cause in a log."""

import json
import sys
import textwrap

from health.faults import Refusal
from health.logs import CHUNK, LogReader
from orchestrator.exits import FINISHED
from orchestrator.progress import say

_NOT_TEXT = {b"\x1f\x8b": "compressed. Pipe it through zcat", b"\xff\xfe": "UTF-16. Save it as UTF-8"}


def diagnose(path: str, *, as_json: bool) -> int:
    reader = LogReader()
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as log:
            if reason := _NOT_TEXT.get((data := log.read(CHUNK))[:2]):
                raise Refusal(f"The log is {reason}.")
            while data:
                reader.feed(data)
                data = log.read(CHUNK)
    except OSError as error:
        raise Refusal(f"Cannot read the log {path}: {error.strerror}.") from error
    fault = reader.verdict()
    if as_json:
        print(json.dumps({name: getattr(fault, name) for name in ("kind", "retryable", "cause", "evidence", "advice")}))
    else:
        restart = "may help" if fault.retryable else "will not help"
        say(f"Cause ({fault.kind}): {fault.cause}\n\n{textwrap.indent(fault.evidence, '  | ')}\n")
        say(f"A restart {restart}. {fault.advice}")
    return FINISHED
