"""What went wrong, and what was done about it."""

from typing import Literal

from msgspec import Struct, structs

from health.processes import Process

Kind = Literal[
    "crash",
    "hang",
    "connection",
    "startup",
    "descriptors",
    "engine",
    "sample",
    "memory",
    "numerical",
    "hardware",
    "disk",
    "checkpoint",
    "preemption",
    "unknown",
]

Action = Literal[
    "report",
    "retry",
    "restart worker",
    "restart group",
    "restart job",
    "take out of service",
    "shrink memory",
    "avoid node",
    "set aside",
    "skip batch",
    "roll back",
    "wait for room",
    "restart everything",
    "stop",
]


class Fault(Struct, frozen=True):
    """A diagnosis, and the process that it is about."""

    kind: Kind
    cause: str
    evidence: str = ""
    advice: str = ""
    retryable: bool = True
    role: str = ""
    index: int = 0
    node: str = ""
    silent_for: float = 0.0
    """For how many seconds it had shown no life, or no progress, when it was noticed."""

    def of(self, process: Process) -> "Fault":
        return structs.replace(self, role=process.role, index=process.index, node=process.node)

    @property
    def who(self) -> str:
        name = "rollout actor" if self.role == "rollout" else self.role.replace("_", " ")
        return f"{name} {self.index}" if name else "the run"

    @property
    def where(self) -> str:
        return self.who + (f" on {self.node}" if self.node else "")


class Incident(Struct, frozen=True):
    """A fault that was noticed."""

    fault: Fault
    action: Action
    launch: str
    rollout_id: int
    detected_at: float
    recovered_at: float | None = None
    notice: str = ""
    """The id under which it was reported, so that a new supervisor does not act on it again."""
    charged: bool = False
    """Whether it counts towards escalation: the policy chose the action."""
    reason: str = ""
    """Why the policy chose it."""
    stacks: str | None = None
    """The file that holds every process's Python stacks, relative to the run folder."""
    lost: str = ""
    """Under `wrap`: what the resume that followed could not bring back."""

    @property
    def is_open(self) -> bool:
        """Whether a cure for it is under way."""
        return self.charged and not self.recovered_at and self.action != "stop"


class FaultError(Exception):
    """Raised by code that knows the diagnosis."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.cause


class Refusal(Exception):
    """The command cannot be carried out as given. The message is for the user, and says what to change."""


class Fenced(Exception):
    """A successor has taken over."""
