import re
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from msgspec import Meta

from health.config import Count, Name, Natural, Positive, Section

RewardType = Literal[
    "math", "deepscaler", "dapo", "f1", "gpqa", "remote_rm", "boxed_math", "boxed_f1", "boxed_gpqa", "by_row"
]
_GRADERS = tuple(name for name in get_args(RewardType) if name != "by_row")
_KEY_IN_QUERY = re.compile(r"(key|token|secret|password|auth|sig)\w*=(?!\$)", re.IGNORECASE)


class RewardConfig(Section, frozen=True):
    type: RewardType | None = None
    path: Name | None = None
    type_key: Name | None = "rm_type"
    require_boxed: bool = False
    url: Name | None = None
    key: Name | None = None
    group: bool = False
    python_path: tuple[Name, ...] = ()
    timeout: Positive = 60.0
    retries: Natural = 2
    outage: Positive = 30.0
    max_processes: Count = 64
    max_set_aside: Annotated[float, Meta(ge=0, le=1)] = 0.25

    def __post_init__(self) -> None:
        if (self.type is None) == (self.path is None):
            raise ValueError("needs either `type: math` or `path: my_reward.py:score`, and not both")
        if self.group and not self.path:
            raise ValueError("group is for a plug-in, which `path` names")
        if self.type == "remote_rm" and not self.url:
            raise ValueError("type: remote_rm needs a url")
        if self.url and not self.url.startswith("$"):
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.netloc:
                raise ValueError("url must be like http://HOST:PORT/score")
            if (parts.username and not (parts.password or parts.username).startswith("$")) or _KEY_IN_QUERY.search(
                parts.query
            ):
                raise ValueError("url is stored, so it must hold no key. Write ${NAME} for a variable that has it")

    def type_of(self, metadata: dict[str, Any]) -> str:
        """The built-in reward for a row."""
        kind = str((self.type_key and metadata.get(self.type_key)) or self.type).strip()
        if kind not in _GRADERS:
            has = "none" if kind == "by_row" else f"{kind!r:.60}"
            raise ValueError(f"the metadata's {self.type_key!r} must be one of {', '.join(_GRADERS)}, and is {has}")
        if kind == "remote_rm" and not self.url:
            raise ValueError("the row's reward is remote_rm, which needs reward.url")
        return kind

    def needs_label(self, metadata: dict[str, Any]) -> bool:
        if self.path or (kind := self.type_of(metadata)) == "remote_rm":
            return False
        return not (kind.endswith("gpqa") and metadata.get("correct_letter"))
