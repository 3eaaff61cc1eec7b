"""What a run needs of another maker's server: how to start it, and how to control it."""

import abc
import pkgutil
from pathlib import Path
from typing import NamedTuple

from workers.engines.client import WRONG_WEIGHTS, Client, EngineError
from workers.engines.config import EngineConfig
from workers.engines.messages import Request

NO_WEIGHTS = "unverified"
_CLIENTS = {
    "embedded": "workers.engines.embedded.client:EmbeddedClient",
    "sglang": "workers.engines.sglang:SGLang",
    "vllm": "workers.engines.vllm:Vllm",
}


def client_class(backend: str) -> type[Client]:
    return pkgutil.resolve_name(_CLIENTS[backend])


class Launch(NamedTuple):
    config: EngineConfig
    model: str
    device: str
    address: str
    port: int
    scratch: Path
    deterministic: bool
    colocated: bool


class Dialect(Client):
    PARTS: dict[str, str]
    """The roles of the processes without which it cannot serve, by how their titles begin."""

    @staticmethod
    @abc.abstractmethod
    def command(launch: Launch) -> tuple[list[object], dict[str, str]]:
        """The interpreter's arguments, and additions to the environment."""

    @abc.abstractmethod
    async def version(self) -> str | None:
        """The label on its weights. It answers even if it cannot generate."""

    @abc.abstractmethod
    async def label(self, weights: str) -> None: ...

    @abc.abstractmethod
    async def pause(self) -> None:
        """Aborts every request, and holds new ones back."""

    @abc.abstractmethod
    async def resume(self) -> None:
        """With nothing cached from before."""

    @abc.abstractmethod
    async def scramble(self) -> None:
        """Overwrites its weights, so that a tensor that an update misses cannot go unseen."""

    @abc.abstractmethod
    async def load(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def score(self, tokens: list[int]) -> list[float]:
        """The log-probability of each token but the first."""

    @abc.abstractmethod
    async def sleep(self) -> None:
        """Frees its GPUs' memory, while paused."""

    @abc.abstractmethod
    async def wake(self) -> None: ...

    async def expect_broadcast(self) -> None:
        raise NotImplementedError

    async def misfit(self) -> str | None:
        """Why a server that someone else started cannot be used."""
        return None

    async def check_generation(self) -> None:
        """Unlike /health, this fails when the scheduler does not run."""
        await self._get("/health_generate")


def plain_sampling(request: Request) -> dict[str, object]:
    """A server would take what is left out from the model's generation_config.json."""
    shape = {"temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k}
    return {**shape, "stop_token_ids": request.stop_tokens, "min_p": 0.0, "repetition_penalty": 1.0}


def check_version(served: set[str | None], wanted: str) -> None:
    if served != {wanted}:
        raise EngineError(WRONG_WEIGHTS, f"it served the weights {', '.join(sorted(map(str, served)))}, not {wanted}")
