"""Bringing the run's copies of its data up to date, without reading files that have not changed."""

import os
from pathlib import Path

import msgspec
from msgspec import structs

from health.faults import Refusal
from workers.data import formats
from workers.data.corpus import Corpus, Prompts, files_of, store_rows
from workers.data.rows import read_rows
from workers.records import checksum
from workers.rollout.config import MOST_SAMPLES
from workers.rollout.messages import Task


def update(task: Task, earlier: tuple[Task, Corpus] | None, folder: Path, *, distrust: bool) -> Corpus:
    """With `distrust`, a copy is made anew if that is possible."""
    was, known = earlier or (None, None)
    if not known or not all(path.exists() for path in files_of(folder, known.digest)):
        corpus = _copy(task, folder)
    elif was and was.data.paths == task.data.paths and not all(_times(task)):  # The run has its own copy.
        corpus = structs.replace(known, rows=len(Prompts(folder, known.digest, 0, shuffle=False)), too_long=None)
    elif distrust or known.stamp != _stamp(task, _times(task), folder, known.digest):
        corpus = _copy(task, folder)
    else:
        corpus = known
    if known and was and (known.digest, structs.replace(was.data, path=task.data.path)) == (corpus.digest, task.data):
        corpus = structs.replace(corpus, too_long=known.too_long)
    if task.name and corpus.rows * task.rollout.n_samples_per_prompt > MOST_SAMPLES:
        raise Refusal(f"The evaluation set {task.name} is past the limit of {MOST_SAMPLES:,} samples. Use path@[:N].")
    return corpus


def _copy(task: Task, folder: Path) -> Corpus:
    times, raw = _times(task), task.rollout.custom_generate_function is not None
    corpus = store_rows(read_rows(task.data, task.reward, raw_messages=raw), folder)
    return structs.replace(corpus, stamp=_stamp(task, times, folder, corpus.digest))


def _times(task: Task) -> list[object]:
    return [_status(source.path) for source in formats.sources(task.data)]


def _stamp(task: Task, times: list[object], folder: Path, digest: str) -> str:
    reward, sizes = task.reward, [path.stat().st_size for path in files_of(folder, digest)]
    checks = reward.type, reward.type_key, reward.url is None, task.rollout.custom_generate_function is None
    return checksum([msgspec.json.encode([task.data, checks, times, sizes])])


def _status(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return os.fsencode(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns
