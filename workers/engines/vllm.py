"""vLLM."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from workers.engines import vllm_guard
from workers.engines.client import EngineError
from workers.engines.dialect import Dialect, Launch, check_version, plain_sampling
from workers.engines.messages import Chunk, Request

_ROUTE = "/inference/v1/generate"
_LOG_PROBS = "processed_logprobs"  # Its default ignores the temperature.
_ON_CPU = (
    *("--enforce-eager", "--kv-cache-memory-bytes", 2**30, "--gpu-memory-utilization", 0.1),
    *("--max-num-batched-tokens", 1024),
)


class _Token(Struct):
    logprob: float


class _LogProbs(Struct):
    content: list[_Token] = []


class _Span(Struct):
    version: str | None


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _LogProbs | None = None
    finish_reason: str | None = None
    weight_versions: list[_Span] | None = None


class _Event(Struct):
    choices: list[_Choice] = []
    error: dict[str, Any] | None = None


_EVENTS = msgspec.json.Decoder(_Event)


class Vllm(Dialect):
    PARTS = {"VLLM::EngineCore": "scheduler", "VLLM::Worker": "scheduler"}

    @staticmethod
    def command(launch: Launch) -> tuple[list[object], dict[str, str]]:
        config, on_cpu = launch.config, launch.device == "cpu"
        (launch.scratch / "slime_run_guard.py").symlink_to(vllm_guard.__file__)
        arguments: list[object] = [
            *("-m", "vllm.entrypoints.cli.main", "serve", launch.model),
            *("--host", launch.address, "--port", launch.port),
            *("--tensor-parallel-size", config.tensor_parallel_size, "--dtype", config.dtype_on(launch.device)),
            *("--max-num-seqs", config.max_running_requests, "--max-model-len", "auto"),
            *("--generation-config", "vllm", "--logprobs-mode", _LOG_PROBS, "--middleware", "slime_run_guard.Guard"),
            *("--distributed-executor-backend", "mp" if config.tensor_parallel_size > 1 else "uni"),
            *("--disable-uvicorn-access-log", "--disable-log-stats"),
            *(_ON_CPU if on_cpu else ("--gpu-memory-utilization", f"{config.memory_fraction:.3f}")),
        ]
        arguments += ["--enable-sleep-mode"] * (launch.colocated and not on_cpu)
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": launch.address, "VLLM_NO_USAGE_STATS": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(launch.scratch), os.environ.get("PYTHONPATH")]))
        if launch.deterministic and on_cpu:  # It has no batch-invariant kernels.
            arguments += ["--max-num-seqs", 1, "--no-enable-prefix-caching"]
        elif launch.deterministic:
            env["VLLM_BATCH_INVARIANT"] = "1"
        return arguments, env | ({"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} if on_cpu else {})

    def _encode(self, request: Request) -> tuple[str, object]:
        sampling = plain_sampling(request)
        sampling |= {"max_tokens": request.max_new_tokens, "seed": request.seed, "logprobs": 0, "detokenize": False}
        return _ROUTE, {"token_ids": request.input_ids, "sampling_params": sampling, "stream": True}

    def _decode(self, data: str, request: Request, count: int) -> Chunk:
        if error := (event := _EVENTS.decode(data)).error:
            raise EngineError(int(error.get("code") or 500), str(error.get("message", data)))
        if not event.choices:
            return Chunk()
        choice = event.choices[0]
        chunk = Chunk(choice.token_ids or [], [token.logprob for token in (choice.logprobs or _LogProbs()).content])
        if len(chunk.tokens) != len(chunk.log_probs):
            raise EngineError(502, f"it sent {len(chunk.tokens)} tokens and {len(chunk.log_probs)} log-probabilities")
        if choice.finish_reason in ("stop", "length"):  # Only the last event says which weights served.
            check_version({span.version for span in choice.weight_versions or ()}, request.weights)
            chunk.finish = "stop" if choice.finish_reason == "stop" else "length"
        return chunk

    async def confirm(self, request: Request) -> None:
        check_version({await self.version()}, request.weights)

    async def version(self) -> str | None:
        return (await self._get("/weight_info"))["weight_version"]

    async def label(self, weights: str) -> None:
        await self._post("/update_weight_version", {"new_version": weights})

    async def pause(self) -> None:
        await self._post("/pause?mode=abort")

    async def resume(self) -> None:
        await self._post("/reset_prefix_cache")
        await self._post("/resume")

    async def scramble(self) -> None:
        await self._post("/weight_checker", {"action": "reset"})

    async def load(self, folder: Path) -> None:
        await self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})

    async def score(self, tokens: list[int]) -> list[float]:
        sampling = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0, "detokenize": False}
        answer = await self._post(_ROUTE, {"token_ids": tokens, "sampling_params": sampling})
        return [
            entry[str(token)]["logprob"] for token, entry in zip(tokens[1:], answer["prompt_logprobs"][1:], strict=True)
        ]

    async def sleep(self) -> None:
        await self._post("/sleep?level=2")

    async def wake(self) -> None:
        await self._post("/wake_up")

    async def misfit(self) -> str | None:
        settings = (await self._get("/server_info?config_format=json"))["vllm_config"]
        if settings["model_config"]["logprobs_mode"] != _LOG_PROBS:
            return f"its log-probabilities ignore the temperature. Start it with --logprobs-mode {_LOG_PROBS}"
        return None
