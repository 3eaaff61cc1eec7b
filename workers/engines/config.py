from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, structs

from health.config import Count, Name, Positive, Section
from workers.trainers.messages import Form

KEY_VARIABLE = "SLIME_RUN_ENGINE_KEY"
"""Holds the key of servers that are not the run's own. The run's own get theirs in it."""

# The run sets these itself, and depends on them.
_OWN_FLAGS = (
    *("--host", "--port", "--api-key", "--admin-api-key", "--model", "--model-path", "--config", "--dtype"),
    *("--tp", "-tp", "--tp-size", "--tensor-parallel-size", "--logprobs-mode", "--uds"),
)
_FOR_OTHERS = ("tensor_parallel_size", "args", "urls", "dtype", "weight_sync")


class EngineConfig(Section, frozen=True):
    backend: Literal["embedded", "sglang", "vllm"] = "embedded"
    python: Name | None = None
    count: Count = 1
    tensor_parallel_size: Count = 1
    args: tuple[str | int | float, ...] = ()
    urls: tuple[Name, ...] = ()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    memory_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.8
    weight_sync: Literal["file", "collective"] = "file"
    scramble: bool = True
    max_log_prob_diff: Positive | None = None
    max_running_requests: Count = 256
    threads: Count | None = None
    resources: dict[str, Positive] = {}

    def __post_init__(self) -> None:
        for field in structs.fields(self) if self.backend == "embedded" else ():
            if field.name in _FOR_OTHERS and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} needs backend: sglang or vllm")
        if self.weight_sync == "collective" and self.backend != "sglang":
            raise ValueError("weight_sync: collective needs backend: sglang")
        for flag in (str(word).partition("=")[0].replace("_", "-") for word in self.args):
            if flag in _OWN_FLAGS:
                raise ValueError(f"args cannot hold {flag}, which the run sets itself")
        if self.urls:
            self._check_urls()
            structs.force_setattr(self, "count", len(self.urls))

    def _check_urls(self) -> None:
        if self.args or self.python:
            raise ValueError("args and python are for servers that the run starts, so they do not go with urls")
        for url in map(urlsplit, self.urls):
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("each of urls must be like http://HOST:PORT")
            if url.username or url.password or url.query:
                raise ValueError(f"urls are stored, so they must hold no key. Put that in {KEY_VARIABLE}")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("urls names a server twice")

    @property
    def gpus(self) -> int:
        """How many the run must find for its engines."""
        return 0 if self.urls else self.count * self.tensor_parallel_size

    @property
    def context_margin(self) -> int:
        """How many of the model's last positions it will not use."""
        return 2 if self.backend == "sglang" else 0

    @property
    def host_class(self) -> str:
        if self.backend == "embedded":
            return "workers.engines.embedded.host:EmbeddedHost"
        return "workers.engines.external:ExternalHost" if self.urls else "workers.engines.owned:OwnedHost"

    def dtype_on(self, device: str) -> str:
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if device == "cuda" and self.backend != "embedded" else "float32"

    def form(self, device: str) -> Form:
        return Form(self.dtype_on(device), foreign=self.backend != "embedded")

    def shrunk(self, times: int) -> "EngineConfig":
        most, fraction = max(1, self.max_running_requests >> times), self.memory_fraction * 0.9**times
        return structs.replace(self, max_running_requests=most, memory_fraction=fraction)
