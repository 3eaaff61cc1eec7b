"""Where a wrapped job runs: marking what it starts, on this machine and in Ray, and clearing that away."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from health import network
from health.text import redact
from orchestrator.ray_environment import HOOK, JOB_CONFIG, UV_RUN, without_runtime_env
from orchestrator.wrapping.inside import tagged
from workers.layout import Layout

_INSIDE = Path(tagged.__file__).parent
_JANITOR_SECONDS = 90


class _Ray(Struct, frozen=True):
    address: str
    python: str


class Sighted(Struct, frozen=True):
    title: str
    pid: int
    node: str
    frozen: bool
    stacks: str


class Death(Struct, frozen=True):
    title: str
    pid: int
    node: str
    at: float
    said: str
    stderr: str


class Survey(Struct, frozen=True):
    retained: bool = False
    """Whether the job has kept its engines for the next attempt."""
    forgotten: bool = False
    """Whether Ray knows nothing of the job."""
    unreached: list[str] = []
    processes: list[Sighted] = []
    deaths: list[Death] = []


class Premises:
    def __init__(self, tag: str, layout: Layout) -> None:
        self._tag, self._layout, self._file = tag, layout, layout.root / "ray.json"

    @property
    def _ray(self) -> _Ray | None:
        """The cluster that the job last joined, as its driver wrote."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._file.read_bytes(), type=_Ray)
        return None

    def environment(self) -> dict[str, str]:
        # Without SPT_NOENV, a process that sets its title overwrites the environment that others can see.
        marks, env = {tagged.VARIABLE: self._tag, "SPT_NOENV": "1"}, dict(os.environ)
        config = json.loads(env.get(JOB_CONFIG) or "{}")
        runtime = config["runtime_env"] = config.get("runtime_env") or {}
        runtime["env_vars"] = (runtime.get("env_vars") or {}) | marks
        env |= marks | {JOB_CONFIG: json.dumps({"metadata": {}} | config), "SLIME_RUN_RAY_FILE": str(self._file)}
        env |= {"SLIME_RUN_THEIR_HOOK": env.get(HOOK, ""), HOOK: "slime_run_hook.hook", "PYTHONUNBUFFERED": "1"}
        env |= {"SLIME_RUN_THEIR_UV": env.get(UV_RUN, "1"), UV_RUN: "0"}
        (hooks := self._layout.exchange / "hook").mkdir(exist_ok=True)
        (hooks / "slime_run_hook.py").write_bytes((_INSIDE / "slime_run_hook.py").read_bytes())
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(hooks)]))
        return env

    def forget_ray(self) -> None:
        """It was the job's own, or is not ours to wait for."""
        self._file.unlink(missing_ok=True)

    async def head_answers(self) -> bool:
        return (ray := self._ray) is None or await network.answers(ray.address)

    async def examine(self) -> Survey:
        return await self._janitor("examine")

    async def sweep(self, *silent: str, retain: bool = False, seconds: float = _JANITOR_SECONDS) -> Survey:
        """`silent` are the ids of actors that had stopped answering."""
        survey = await self._janitor("retain" if retain else "sweep", seconds, *silent)
        if not survey.retained:
            await asyncio.to_thread(tagged.end, self._tag)
        return survey

    async def _janitor(
        self, errand: Literal["examine", "sweep", "retain"], seconds: float = _JANITOR_SECONDS, *silent: str
    ) -> Survey:
        if (ray := self._ray) is None or not await self.head_answers():
            return Survey()
        python = ray.python if os.access(ray.python, os.X_OK) else sys.executable
        env = without_runtime_env()
        env["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
        command = python, str(_INSIDE / "janitor.py"), ray.address, self._tag, errand, *silent
        pipe = asyncio.subprocess.PIPE
        janitor = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, env=env, cwd="/")
        try:
            out, err = await asyncio.wait_for(janitor.communicate(), seconds)
            return msgspec.json.decode(out.strip().rpartition(b"\n")[2], type=Survey)
        except TimeoutError:
            return Survey(unreached=["the cluster"])
        except msgspec.DecodeError:
            with contextlib.suppress(OSError):
                self._layout.log("janitor").write_text(redact(err.decode(errors="replace")), "utf-8")
            return Survey(unreached=[f"the cluster (see {self._layout.log('janitor')})"])
        finally:
            with contextlib.suppress(ProcessLookupError):
                janitor.kill()
