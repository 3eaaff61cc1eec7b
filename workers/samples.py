"""What flows through the RL loop. `Sample` is the one type that plug-ins meet."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from msgspec import Struct

from health.faults import Fault


class Status(enum.StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


_AFTER = {"stop": Status.COMPLETED, "length": Status.TRUNCATED}


@dataclass
class Sample:
    """One response to one prompt, as plug-ins get it. The names are slime's. A plug-in may add attributes."""

    Status: ClassVar = Status

    index: int
    """Unique in the run, and the same on a retry."""
    group_index: int
    prompt: str | list[dict[str, Any]]
    """The text that the model saw, after the chat template."""
    response: str = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    """The prompt's, then the response's."""
    response_length: int = 0
    rollout_log_probs: list[float] | None = None
    status: str = Status.PENDING
    loss_mask: list[int] | None = None
    """For each token of the response: 1 if it is trained on. None means all."""
    reward: float | dict[str, Any] | None = None
    remove_sample: bool = False
    """It counts towards its group's mean, and has no loss."""
    evaluation: bool = False

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)

    def get_reward_value(self, args: Any) -> Any:
        return self.reward[args.reward_key or "score"] if isinstance(self.reward, dict) else self.reward

    def append_response_tokens(
        self,
        args: Any = None,
        *,
        tokens: Iterable[int] = (),
        log_probs: Iterable[float] | None = None,
        trainable: bool = True,
        meta_info: dict[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Extends the response, its mask and its log-probabilities together. A tool's tokens are not `trainable`."""
        new, before = list(tokens), self.response_length
        values = list(log_probs or ()) if trainable else [0.0] * len(new)
        if len(values) != len(new):
            raise ValueError(f"{len(new)} trainable tokens need as many log_probs, not {len(values)}")
        self.tokens = [*self.tokens, *new]
        self.loss_mask = (self.loss_mask or [1] * before) + [int(trainable)] * len(new)
        self.rollout_log_probs = (self.rollout_log_probs or []) + values
        self.response, self.response_length = self.response + (text or ""), before + len(new)
        if meta_info and update_terminal_info:
            self.status = _AFTER[meta_info["finish_reason"]["type"]]


class WeightVersion(Struct, frozen=True):
    steps: int
    """How many rollouts have been trained on."""
    digest: str


class Completion(Struct, frozen=True, omit_defaults=True):
    """A response as it is stored."""

    index: int
    weights: WeightVersion
    tokens: list[int]
    log_probs: list[float]
    """None at all, if a plug-in gave none."""
    status: Status
    text: str
    reward: float | None = None
    loss_mask: list[int] | None = None
    prompt_tokens: list[int] | None = None
    """If they are not its group's."""
    attributes: dict[str, Any] = {}
    """What else plug-ins have set on the sample."""

    @property
    def trainable(self) -> Sequence[int]:
        """The places of the tokens that the loss is on."""
        if self.attributes.get("remove_sample"):
            return ()
        return range(len(self.tokens)) if self.loss_mask is None else [n for n, on in enumerate(self.loss_mask) if on]


class Group(Struct, frozen=True):
    """A drawn prompt and its outcome: scored completions, or the reason why it has none."""

    index: int
    line: int
    """The prompt's line in its file; in Parquet, its row."""
    prompt: str | list[dict[str, Any]]
    prompt_tokens: list[int]
    completions: list[Completion]
    set_aside: Fault | None = None
    filtered: str | None = None
    """Why another prompt was drawn in its place."""
    file: str = ""
    """If the data has several."""

    @property
    def rewards(self) -> list[float]:
        return [completion.reward for completion in self.completions if completion.reward is not None]


class Shard(Struct, frozen=True):
    """A file of groups."""

    name: str
    checksum: str


class Batch(Struct, frozen=True):
    """A rollout's groups, stored. They are the drawn prompts from `start` up to `end`."""

    start: int
    end: int
    shards: tuple[Shard, ...]
    set_aside: int
    metrics: dict[str, float]
    put_back: int = 0
    """How many prompts the run has drawn and not needed, up to here. The next rollout draws this one's again."""
