"""What one line of any job's log says: a cause, a death, or only that something else has failed."""

import enum
import re
from typing import NamedTuple, get_args

from health.diagnosis import RULES, Rule
from health.faults import Kind


class Weight(enum.IntEnum):
    """How much a line explains. The least number wins."""

    VERDICT = 0
    HARDWARE = 1
    RESOURCE = 2
    ERROR = 3
    """An exception of the job's own, or a death. Of these, the first is the cause."""
    WAITING = 4
    VICTIM = 5
    HINT = 6


class Sign(NamedTuple):
    weight: Weight
    rule: Rule
    text: str
    is_exception: bool = False


ANCHORS = (
    *("rror", "ERROR", "Exception", "Kill", "kill", "SIG", "Fatal", "Segmentation", "Xid", "of memory", "on memory"),
    *("No space", "quota exceeded", "open files", "imeout", "CANCELLED", "NaN", "nan", "not exist", "not find"),
    *("node types", "nfeasible", "died", "dead", "xit code", "xitcode", "Interrupt", "Evicted", "stopped. ", " -> "),
    *("not found", "ailed", "fallen off", "imed out", "GPU is lost", "preempted"),
)
"""Every line that has a sign holds one of these."""

CHECKLIST = (
    "Check `dmesg -T` on each node for the OOM killer and for Xid errors; the dead process's own log, worker-*.err in "
    "Ray's session folder; the scheduler's record of a preemption; the limit on open files; and free disk space."
)
_MEMORY = "Lower the tokens in a micro-batch or the engines' share of the GPU, or give the job more memory."
ADVICE = {
    "memory": _MEMORY,
    "disk": "Free some room on that disk, or make it writable. Old checkpoints and Ray's session folder fill it.",
    "descriptors": "Raise the limit on open files (`ulimit -n`) before Ray starts, or make fewer requests at once.",
}
_NO_RESTART = "A restart cannot cure this."
_LAST_WORDS = "Resume from the last checkpoint. If it returns, look at the stack that the process printed."

_SPECIAL: tuple[tuple[Weight, Rule], ...] = (
    (
        Weight.HARDWARE,
        Rule("hardware", r"ECC error|double.bit ECC|GPU is lost|ERR_ECC", RULES[0].advice),
    ),
    (
        Weight.RESOURCE,
        Rule("memory", r"oom.kill|OOMKilled|killed due to memory pressure|Out of memory: Kill", _MEMORY),
    ),
    (
        Weight.RESOURCE,
        Rule(
            "preemption",
            r"CANCELLED AT \S+( DUE TO [A-Z ]+)?|[Rr]eason: +(Evicted|Preempt)|node was preempted",
            "Start the job again from its last checkpoint.",
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "checkpoint",
            r"PytorchStreamReader failed|Checkpoint(ing)?Exception|Invalid metadata file|not a distributed checkpoint"
            r"|UnpicklingError|Ran out of input|SafetensorError|No such file.*\biter_\d{7}",
            "The checkpoint is damaged or incomplete. Resume from the one before it.",
            retryable=False,
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "numerical",
            r"found (NaN|Inf)|[Uu]nexpected result (nan|inf)|contains either `inf`, `nan`"
            r"|non-finite|[Ll]oss is (NaN|nan)",
            "Go back to a checkpoint from before it, with a lower learning rate. Look at the rewards of that batch.",
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "sample",
            r"(longer than|exceeds) the (model's )?(maximum )?(context|model) length|maximum context length is",
            "Leave out prompts that are too long, or shorten the response.",
            retryable=False,
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "startup",
            r"error: (unrecognized arguments|the following arguments|argument )|^(Syntax|Indentation)Error"
            r"|can't open file|command not found|HFValidationError|RepositoryNotFoundError|Repo id must"
            r"|does not appear to have a file|is not a local folder|ActorUnschedulableError",
            f"{_NO_RESTART} Mend the command, the path or the code.",
            retryable=False,
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "startup",
            r"The name .* is already taken|ActorAlreadyExistsError",
            "An earlier attempt has left an actor behind. End it, and start again.",
        ),
    ),
    (
        Weight.ERROR,
        Rule("engine", r"[Ww]eight version mismatch", "An engine serves old weights. Restart the job."),
    ),
    (
        Weight.ERROR,
        Rule(
            "crash",
            r"Fatal Python error: (Segm|Abort|Bus|Illegal|Float)|Segmentation fault|SIG(SEGV|ABRT|BUS|ILL)\b(?! is)"
            r"|xit ?code\s*:? ?-(6|7|11)\b|illegal memory access|device-side assert",
            _LAST_WORDS,
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "preemption",
            r"SIGTERM received|[Rr]eceived (signal )?SIGTERM|SignalException|^KeyboardInterrupt",
            "It was told to stop. Start it again from its last checkpoint.",
        ),
    ),
    (
        Weight.ERROR,
        Rule(
            "crash",
            r"Worker exit type: SYSTEM_ERROR|A worker died or was killed|WorkerCrashedError|(^|\d )Killed\b(?! proc)"
            r"|xit ?code\s*:? ?(-9|137)\b|(by|Signal 9 \(|with) ?SIGKILL|marked dead|node has died|NodeDiedError"
            r"|Failed to connect to GCS within|GCS (server )?(is dead|may have been killed)",
            CHECKLIST,
        ),
    ),
    (
        Weight.WAITING,
        Rule(
            "hang",
            r"Watchdog caught collective operation timeout|[Ww]atchdog timeout|Timed out waiting \d+ ?ms|ping timeout"
            r"|GetTimeoutError|DistStoreError|wait timeout after|NCCL.*timed? ?out",
            "One process did not take part, and the others gave up. Find the rank that is missing from these messages, "
            "and look at its log; next time, at its stack with `py-spy dump`.",
        ),
    ),
    (
        Weight.WAITING,
        Rule(
            "startup",
            r"No available node types can fulfill|[Ii]nfeasible (resource|task|actor)",
            "The cluster lacks what the job asks for. Add nodes, or ask for less.",
            retryable=False,
        ),
    ),
    (
        Weight.WAITING,
        Rule(
            "engine",
            r"\b50[234]\b.{0,30}(Unavailable|Gateway)|no_available_workers|Health check failed|RemoteProtocolError"
            r"|(Connect|Read|Pool)Timeout|httpx\.(Connect|Read)Error|url=\S+/generate|EngineDeadError",
            "An engine refused or dropped requests. Look at its log, and at how many requests are made at once.",
        ),
    ),
    (
        Weight.HINT,
        Rule(
            "checkpoint",
            r"state_dict_\d+\.pt does not exist|could not find the metadata file",
            "The job did not load what it should have, and began its data or its model anew. Resume from a checkpoint "
            "that has both.",
            retryable=False,
        ),
    ),
    (Weight.HINT, Rule("numerical", r"(loss|grad.norm)['\"]?[:=] ?(nan|inf)\b", "Go back to an earlier checkpoint.")),
)
_ECHO = re.compile(
    r"Actor(Unavailable|Died)Error|RayActorError|RayTaskError|OwnerDiedError|ChildFailedError|CancelledError|^EOFError"
    r"|Socket closed|Broken ?[Pp]ipe|ncclRemoteError|remote process exited|communicator was aborted|Process\w+Exception"
    r"|initialization failed|terminated unexpectedly|^SystemExit"
)
_EXCEPTION = re.compile(r"(?<![\w.(\[/])(?:\w+\.)*\w*(?:Error|Exception|Timeout|Interrupt)(?:\(\w+\))?(?::(?: |$)|$)")
_QUOTED = re.compile(r"""(raise|except|assert|return|if|class|def|from|import) |File "|#|[\w.]+\(""")
_MILD = re.compile(r"\b(WARNING|WARN|INFO|DEBUG|\w*Warning)\b|[Rr]etrying|[Ii]gnor(e|ing)|[Ff]alling back")
_OUR_OWN = re.compile(rf"(The run has stopped\.|^(?:[\d:]+ +)?!) [^:]*: ({'|'.join(get_args(Kind))}): (.+)")
_MAYBES = re.compile(r"(Some common causes|There are some potential root causes).*|To troubleshoot .*(?=Worker PID)")
_PREFIX = re.compile(
    r"""(?x)\s*(
        \([\w.:<> -]+(\ pid=\d+[^)]*|,\ [^)]*)?\)(?=\s|$) | \[[^\]]{1,120}\]:?(?=\s|$)
        | \d{4}-\d\d-\d\d[T\ ][\d:.,]+(Z|[+-][\d:]+)?
        | std(out|err)\ [FP] | [\w.-]*[a-z][\w.-]*\ +\| | \w+(-\w+){2,}(?=\s) | \d+:(?=\s)
        | [\w.]+:\d+\ --? | ERROR(\ [\d:\ -]+\d)? | [|>]
    )(?:\ |\t|$)"""
)
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|\ufffd)?\[\d{1,2}(?:;\d{1,3})*m|\x1b\[[\d;?]*[A-Za-z]")


_FOLD = re.compile(
    (
        rf' (?= *File "|Traceback \(|(?:\x1b?\[\d+m)?\((?:[\w.]+ pid=|raylet)|\*\*\* SIG|(?:kernel|slurmstepd):)'
        rf"|(?<!raise) (?={_EXCEPTION.pattern})"
    ).encode()
)


def unfold(line: bytes) -> bytes:
    """A traceback whose line ends have become spaces is put on several lines again. Its length stays the same."""
    return _FOLD.sub(b"\n", line)


def plain(line: bytes) -> str:
    """Without colours, or the JSON that a log's collector has put around it."""
    text = _COLOUR.sub("", line.decode(errors="replace"))
    if text.lstrip().startswith(("{", '"')):
        text = re.sub(r'^\s*\{.*?"(?:log|message|msg)": ?"|(?<!\\)"(, ?"\w+": ?.*)?\}\s*$', "", text)
    return text.replace('\\"', '"')


def bare(line: str) -> str:
    """Without what Ray, torch, the logger and the log's collector have put before it."""
    at = 0
    while found := _PREFIX.match(line, at):
        at = found.end()
    return line[at:].strip()


def read(line: str) -> Sign | None:
    text = _MAYBES.sub("", bare(line)).strip()
    if ours := _OUR_OWN.search(text):
        rule = Rule(ours[2], "", "See `slime-run status`.", retryable=ours[1].endswith("!"))  # type: ignore[arg-type]
        return Sign(Weight.ERROR if rule.retryable else Weight.VERDICT, rule, ours[3])
    head = _EXCEPTION.search(text)
    raised = head is not None and head.start() == 0 and not text.startswith("Error")
    if not raised and _QUOTED.match(text):
        return None
    mild = not raised and _MILD.search(line) is not None
    for weight, rule in _ALL:
        if re.search(rule.pattern, text):
            if mild and rule.kind in ("startup", "memory") and weight != Weight.WAITING and "kill" not in text:
                return None
            is_code = raised and rule.kind in ("startup", "checkpoint", "sample")
            return Sign(weight, rule, text, is_exception=is_code)
    if raised:
        return Sign(
            Weight.ERROR,
            Rule("unknown", "", "Mend the code or the data. A restart helps if it was chance."),
            text,
            True,
        )
    return None


def _shared(*kinds: Kind) -> list[Rule]:
    """The classifier's own rules, with advice that fits any job."""
    return [rule._replace(advice=ADVICE.get(rule.kind, rule.advice)) for rule in RULES if rule.kind in kinds]


_PORT, _LOST = _shared("connection")
_ALL = (
    *((Weight.HARDWARE, rule) for rule in _shared("hardware")),
    *((Weight.RESOURCE, rule) for rule in _shared("disk", "memory", "descriptors")),
    *((Weight.ERROR, rule) for rule in (*_shared("startup"), _PORT)),
    *_SPECIAL,
    (Weight.VICTIM, _LOST._replace(advice=CHECKLIST)),
    (Weight.VICTIM, Rule("unknown", _ECHO.pattern, CHECKLIST)),
)
