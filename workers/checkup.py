"""The checks of one node: can it take part in a run?"""

import fcntl
import importlib.metadata
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct, field
from packaging.version import Version

from health import limits
from health.diagnosis import of_exit
from health.text import size
from workers.engines.config import EngineConfig
from workers.trainers.config import TrainerConfig

_ENGINE_MODULES = ("slime_run", "msgspec", "psutil", "xxhash", "torch", "transformers", "safetensors", "aiohttp")
_OTHER_MODULES = ("httpx_aiohttp", "math_verify", "tenacity", "ray")
_IMPORT = "import sys\nfor name in sys.argv[1:]: __import__(name)"
_FIND = "import importlib.util as u, sys\nfor name in sys.argv[1:]: u.find_spec(name.split('.')[0]) or __import__(name)"
_MUST_AGREE = ("slime-run", "torch", "transformers")
_OLDEST = {"ray": "2.61", "torch": "2.9", "transformers": "5.12"}
_FEWEST_DESCRIPTORS, _AMPLE_DESCRIPTORS = 200, 4096
_RAY_SHARED_BYTES = 100 * 2**20


class Finding(Struct, frozen=True):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    text: str
    node: str = field(default_factory=socket.gethostname)
    amount: int = 0


class Survey(Struct, frozen=True):
    folder: str
    """The run folder."""
    witness: str
    """A file in it, which a node that sees the same folder sees too."""
    files: tuple[str, ...]
    versions: dict[str, str]
    engine: EngineConfig
    trainer: TrainerConfig
    thorough: bool
    """Whether to import the libraries, which takes seconds. A launch finds that out as its spares start."""


def versions(names: Iterable[str] = _MUST_AGREE) -> dict[str, str]:
    return {name: d.version for name in names for d in list(importlib.metadata.distributions(name=name))[:1]}


def check_node(survey: Survey) -> list[Finding]:
    free = limits.available_memory()
    memory = Finding("memory", "ok", f"{size(free)} free, within the cgroup's limit", amount=free)
    machine = [*_imports(survey), _descriptors(), _shared_memory(), memory]
    return [*machine, _folder(survey), *_files(survey), _proxies(), *_servers(survey.engine.urls)]


def _import_failure(python: str, modules: Sequence[str], advice: str, *, thorough: bool) -> Iterator[Finding]:
    code = _IMPORT if thorough else _FIND
    try:
        done = subprocess.run([python, "-P", "-c", code, *modules], capture_output=True, text=True, errors="replace")
    except OSError as error:
        yield Finding("imports", "failed", f"{python} cannot be run: {error.strerror}.")
    else:
        if done.returncode:
            cause = of_exit(done.returncode, done.stderr).cause
            yield Finding("imports", "failed", f"in {python}: {cause}. {advice}")


def _imports(survey: Survey) -> Iterator[Finding]:
    engine, plain = survey.engine, "Install slime-run for it."
    needs: list[tuple[str, Sequence[str], str]] = [(sys.executable, (*_ENGINE_MODULES, *_OTHER_MODULES), plain)]
    if survey.trainer.backend == "megatron":
        needs.append((sys.executable, ["megatron.core"], "Install slime-run's extra `megatron`."))
    if engine.backend != "embedded" and not engine.urls:
        advice = f"Set engine.python to the interpreter of an environment that has {engine.backend}."
        needs.append((engine.python or sys.executable, [engine.backend], advice))
    elif engine.python:
        needs.append((engine.python, _ENGINE_MODULES, plain))
    if failures := [failure for need in needs for failure in _import_failure(*need, thorough=survey.thorough)]:
        yield from failures
        return
    for name, version in versions(_OLDEST).items():
        if Version(version).release < Version(_OLDEST[name]).release:
            advice = f"Only `wrap` and `diagnose` work with that: pip install '{name}>={_OLDEST[name]}'"
            yield Finding("imports", "failed", f"it has {name} {version}. {advice}")
    here = versions()
    for name, version in survey.versions.items():
        if here.get(name, version).partition("+")[0] != version.partition("+")[0]:
            yield Finding("imports", "failed", f"it has {name} {here[name]}, and the launcher has {version}.")
    yield Finding("imports", "ok", ", ".join(f"{name} {version}" for name, version in here.items()))


def _descriptors() -> Finding:
    limits.raise_descriptor_limit()
    text = f"a process may open {(most := limits.descriptors()[1])} files"
    if most < _FEWEST_DESCRIPTORS:
        return Finding("limits", "failed", f"{text}, and Ray needs {_FEWEST_DESCRIPTORS}. Raise `ulimit -Hn`.")
    if most < _AMPLE_DESCRIPTORS:
        return Finding("limits", "warning", f"{text}, so fewer requests run at once. Raise `ulimit -Hn`.")
    return Finding("limits", "ok", text)


def _shared_memory() -> Finding:
    try:
        os.close(os.memfd_create("slime-run-check"))
    except OSError as error:
        return Finding("shared memory", "failed", f"snapshots need memfd_create, which fails: {error.strerror}.")
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free < _RAY_SHARED_BYTES:
        return Finding("shared memory", "warning", f"/dev/shm has {size(free)} free, so Ray will use the disk.")
    return Finding("shared memory", "ok", f"/dev/shm has {size(free)} free")


def _folder(survey: Survey) -> Finding:
    if not os.path.exists(survey.witness):
        return Finding("run folder", "failed", f"it does not see {survey.folder}. Use a folder that all nodes share.")
    try:
        with tempfile.NamedTemporaryFile(dir=Path(survey.witness).parent, buffering=0) as file:
            file.write(b"\n")
            os.fdatasync(file.fileno())
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        return Finding("run folder", "failed", f"it cannot write, sync and lock in {survey.folder}: {error.strerror}.")
    return Finding("run folder", "ok", "can be written, synced and locked")


def _files(survey: Survey) -> Iterator[Finding]:
    for path in survey.files:
        if not os.access(path, os.R_OK):
            yield Finding("files", "failed", f"it cannot read {path}. Put that where all nodes can.")


def _servers(urls: Sequence[str]) -> Iterator[Finding]:
    def refusal(url: str) -> str | None:
        parts = urlsplit(url)
        try:
            socket.create_connection(
                (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 3
            ).close()
        except OSError as error:
            return f"nothing answers at {url}: {error.strerror or error}."
        return None

    with ThreadPoolExecutor(32) as pool:
        silent = list(filter(None, pool.map(refusal, urls)))
    yield from (Finding("engines", "failed" if len(silent) == len(urls) else "warning", text) for text in silent)
    if urls and not silent:
        yield Finding("engines", "ok", "each of engine.urls answers")


def _proxies() -> Finding:
    """Only their names: a proxy's URL may hold a password."""
    names = sorted(
        name
        for name, value in os.environ.items()
        if value and name.lower() in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")
    )
    if names and os.environ.get("RAY_grpc_enable_http_proxy", "0").lower() in ("1", "true"):  # noqa: SIM112
        return Finding("proxies", "warning", f"RAY_grpc_enable_http_proxy sends Ray's own traffic through {names[0]}.")
    return Finding(
        "proxies", "ok", f"{', '.join(names)} set; the run's own traffic does not use it" if names else "none set"
    )
