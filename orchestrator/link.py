"""The socket between the launcher and the supervisor. Either side's death closes it, which the other sees at once."""

from msgspec import Struct

from health.faults import Fault
from orchestrator.config import Config
from orchestrator.events import Event
from orchestrator.placement import Demand


class Brief(Struct, frozen=True):
    config: Config
    demands: dict[str, Demand]
    segment: int = 0
    """The journal's, which only this supervisor may create."""


class Order(Struct, frozen=True):
    """From the launcher, which must not write to the journal while a supervisor does."""

    events: tuple[Event, ...] = ()
    stop: bool = False


class Ending(Struct, frozen=True):
    """The supervisor's last word. Until then it sends the vitals of other machines' processes, again and again."""

    finished: bool = False
    fault: Fault | None = None
    journalled: bool = False
    """If not, the fault is the launcher's to decide on, and the workers live on."""


def address(launch: str, segment: int) -> str:
    return f"\0slime-run/{launch}/supervisor/{segment}"
