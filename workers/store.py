"""Samples and batches on disk."""

import asyncio
import os
import secrets
from collections.abc import Iterable

import msgspec

from health.faults import Fault, FaultError
from workers.layout import Layout
from workers.records import checksum, from_lines, to_line, write_all, write_whole
from workers.samples import Completion, Group, Shard

_LINES = msgspec.json.Decoder(Completion | list[Completion])


class SampleLog:
    """One worker's record of one rollout. A completion is logged when it is generated, and again with its reward."""

    def __init__(self, layout: Layout, prefix: str) -> None:
        self.recorded: dict[int, Completion] = {}
        """What any worker had logged before this one began, and what this one has since."""
        for path in sorted(layout.samples.glob(f"{prefix}????????.log")):
            for body, _ in from_lines(path.read_bytes()):
                if body is not None:
                    self._note(_LINES.decode(body))
        self._file = (layout.samples / f"{prefix}{secrets.token_hex(4)}.log").open("xb", buffering=0)
        self._flushing = asyncio.Lock()
        self._written = self._flushed = 0

    async def append(self, completions: list[Completion]) -> None:
        """They count together or not at all."""
        write_all(self._file.fileno(), to_line(completions[0] if len(completions) == 1 else completions))
        self._note(completions)
        self._written = mine = self._written + 1
        async with self._flushing:  # One flush serves all who wait for it.
            if self._flushed < mine:
                written = self._written
                await asyncio.to_thread(os.fdatasync, self._file.fileno())
                self._flushed = written

    def close(self) -> None:
        self._file.close()

    def _note(self, logged: Completion | list[Completion]) -> None:
        for completion in logged if isinstance(logged, list) else [logged]:
            if completion.reward is not None or completion.index not in self.recorded:
                self.recorded[completion.index] = completion


def write_shard(layout: Layout, prefix: str, groups: list[Group]) -> Shard:
    data = msgspec.json.Encoder().encode_lines(groups)
    name = f"{prefix}{checksum([data])[:12]}.jsonl"
    return Shard(name, write_whole(layout.batches / name, [data]))


def read_groups(layout: Layout, shards: Iterable[Shard]) -> list[Group]:
    """A batch's groups in prompt order, however they were shared out."""
    groups: list[Group] = []
    for shard in shards:
        path = layout.batches / shard.name
        if not path.exists() or checksum([data := path.read_bytes()]) != shard.checksum:
            raise FaultError(Fault("checkpoint", f"the stored batch {path} is damaged or missing"))
        groups += msgspec.json.Decoder(Group).decode_lines(data)
    return sorted(groups, key=lambda group: group.index)
