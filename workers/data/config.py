import re
from typing import Annotated, Any

from msgspec import Meta

from health.config import Count, Name, Section

Paths = Name | Annotated[tuple[Name, ...], Meta(min_length=1)]


class DataConfig(Section, frozen=True):
    path: Paths
    input_key: Name = "prompt"
    label_key: Name | None = "label"
    metadata_key: Name = "metadata"
    tool_key: Name | None = "tools"
    apply_chat_template: bool = False
    apply_chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = True
    shuffle: bool = True
    max_prompt_len: Count | None = None

    def __post_init__(self) -> None:
        if self.apply_chat_template_kwargs and not self.apply_chat_template:
            raise ValueError("apply_chat_template_kwargs does nothing without apply_chat_template: true")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.input_key, self.label_key, self.metadata_key, self.tool_key) if key]


def split_slice(path: str) -> tuple[str, str]:
    """`train.jsonl@[a:b]` as the file and the rest."""
    found = re.fullmatch(r"(.+)(@\[-?\d{0,18}:-?\d{0,18}\])", path, re.DOTALL)
    return (found[1], found[2]) if found else (path, "")
