"""SGLang, 0.5 and 1.x."""

import contextlib
import secrets
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from workers.engines.client import EngineError
from workers.engines.config import KEY_VARIABLE
from workers.engines.dialect import Dialect, Launch, check_version, plain_sampling
from workers.engines.messages import Chunk, Finish, Request

GROUP = "slime-run"
# It takes its keys only as flags, and a command line can be read by every user of the machine.
_MAIN = f"""import os, runpy, sys
sys.argv += [f"--{{flag}}={{os.environ['{KEY_VARIABLE}']}}" for flag in ("api-key", "admin-api-key")]
runpy.run_module("sglang.launch_server", run_name="__main__")"""
_ON_CPU = (
    *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    *("--max-total-tokens", 16384, "--disable-overlap-schedule"),
)
_ONE_AT_A_TIME = ("--max-running-requests", 1, "--disable-radix-cache")  # A CPU has no batch-invariant kernels.
_NOT_FOUND = 404


class _Ending(Struct):
    type: Finish
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    completion_tokens: int = 0
    output_token_logprobs: list[tuple[float, int, str | None]] = []
    finish_reason: _Ending | None = None
    weight_version: str | None = None


class _Event(Struct):
    meta_info: _Meta | None = None
    error: dict[str, Any] = {}


_EVENTS = msgspec.json.Decoder(_Event)


class SGLang(Dialect):
    PARTS = {"sglang::scheduler": "scheduler", "sglang::detokenizer": "detokenizer"}

    @staticmethod
    def command(launch: Launch) -> tuple[list[object], dict[str, str]]:
        config, on_cpu = launch.config, launch.device == "cpu"
        arguments: list[object] = [
            *("-c", _MAIN, "--model-path", launch.model, "--host", launch.address, "--port", launch.port),
            *("--tp-size", config.tensor_parallel_size, "--dtype", config.dtype_on(launch.device)),
            *("--max-running-requests", config.max_running_requests, "--sampling-defaults", "openai"),
            *("--incremental-streaming-output", "--grammar-backend", "none", "--sleep-on-idle"),
            *("--log-level", "warning"),
            *(_ON_CPU if on_cpu else ("--mem-fraction-static", f"{config.memory_fraction:.3f}")),
        ]
        if launch.deterministic:
            arguments += _ONE_AT_A_TIME if on_cpu else ["--enable-deterministic-inference"]
        arguments += ["--enable-memory-saver"] * (launch.colocated and not on_cpu)
        # Without the override, its schedulers meet at a port that is open on every interface.
        env = {
            "SGLANG_HOST_IP": launch.address,
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{launch.scratch}/group",
        }
        return arguments, env | ({"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"} if on_cpu else {})

    def _encode(self, request: Request) -> tuple[str, object]:
        sampling = plain_sampling(request)
        sampling |= {"max_new_tokens": request.max_new_tokens, "sampling_seed": request.seed}
        return "/generate", {
            # It aborts every request whose id begins like a closed one's, and refuses one that it still knows.
            "rid": secrets.token_hex(16),
            "input_ids": request.input_ids,
            "sampling_params": sampling,
            "return_logprob": True,
            "stream": True,
        }

    def _decode(self, data: str, request: Request, count: int) -> Chunk:
        if (meta := (event := _EVENTS.decode(data)).meta_info) is None:  # A stream's errors come with HTTP 200.
            raise EngineError(int(event.error.get("code") or 400), str(event.error.get("message", data)))
        if (ending := meta.finish_reason) and ending.type == "abort":
            raise EngineError(ending.status_code or 503, ending.message or "the request was aborted")
        check_version({meta.weight_version}, request.weights)
        # Someone else's server may repeat all the tokens in each event.
        new = meta.output_token_logprobs[len(meta.output_token_logprobs) - (meta.completion_tokens - count) :]
        if count + len(new) != meta.completion_tokens:
            raise EngineError(502, f"it counts {meta.completion_tokens} tokens, and has sent {count + len(new)}")
        return Chunk([token for _, token, _ in new], [value for value, _, _ in new], ending.type if ending else None)

    async def version(self) -> str | None:
        return (await self._get("/model_info"))["weight_version"]

    async def label(self, weights: str) -> None:
        await self._post("/update_weight_version", {"new_version": weights, "abort_all_requests": True})

    async def pause(self) -> None:
        await self._post("/pause_generation", {"mode": "abort"})  # After the other modes, an update crashes 0.5.

    async def resume(self) -> None:
        await self._end_update()
        await self._post("/flush_cache?timeout=10")
        await self._post("/continue_generation")

    async def scramble(self) -> None:
        await self._post("/weights_checker", {"action": "reset_tensors"})

    async def load(self, folder: Path) -> None:
        await self._post("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})

    async def score(self, tokens: list[int]) -> list[float]:
        body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
        answer = await self._post("/generate", body | {"return_logprob": True, "logprob_start_len": 0})
        return [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]

    async def sleep(self) -> None:
        await self._post("/release_memory_occupation")

    async def wake(self) -> None:
        await self._post("/resume_memory_occupation")

    async def expect_broadcast(self) -> None:
        await self._end_update()  # A sender that died has left one open.
        try:
            await self._post("/begin_weight_update")
        except EngineError as error:
            if error.status != _NOT_FOUND:  # 0.5 has no such route.
                raise

    async def join(self, address: str, port: int, first_rank: int, size: int, backend: str) -> None:
        with contextlib.suppress(EngineError):
            await self._post("/destroy_weights_update_group", {"group_name": GROUP})
        place = {"master_address": address, "master_port": port, "rank_offset": first_rank, "world_size": size}
        await self._post("/init_weights_update_group", place | {"group_name": GROUP, "backend": backend})

    async def receive(self, bucket: dict[str, Any]) -> None:
        await self._post("/update_weights_from_distributed", bucket | {"group_name": GROUP, "flush_cache": False})

    async def _end_update(self) -> None:
        try:
            await self._post("/end_weight_update")
        except EngineError as error:
            if error.status != _NOT_FOUND and "no weight-update session" not in error.text:
                raise
