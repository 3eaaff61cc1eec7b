"""Finding the few lines worth reading in megabytes of log, with no Python for each line."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from pyarrow import compute

_PROBES = np.linspace(0, 1, 14)[1:-1]
_WEIGHTS = 257 ** np.arange(1, len(_PROBES) + 1, dtype=np.uint64)
_NO_DIGITS = np.array([0 if chr(byte) in "0123456789" else byte for byte in range(256)], np.uint64)


class Sieve:
    def __init__(self, chunk: bytes, words: Iterable[str]) -> None:
        """Keeps the lines that hold any of the words."""
        self._bytes = np.frombuffer(chunk, np.uint8)
        edges = np.concatenate([[0], np.flatnonzero(self._bytes == ord("\n")) + 1, [len(chunk)]]).astype(np.int32)
        lines = pa.Array.from_buffers(pa.binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(chunk)])
        kept = _holding(lines, words)
        self._lines, self._starts, self._lengths = lines.take(kept), edges[kept], np.diff(edges)[kept]

    def starts(self, words: Iterable[str], most: int | None, *, alike: bool = True) -> set[int]:
        """Where those begin that hold any of these. Past `most`, only the first and last are given.

        Unless `alike`, a flood of one message is thinned out first, so that it hides no other.
        """
        kept = _holding(self._lines, words)
        starts, lengths = self._starts[kept], self._lengths[kept]
        if most and len(starts) > most and not alike:
            probed = self._bytes[starts[:, None] + (lengths[:, None] * _PROBES).astype(np.int32)]
            keys = _NO_DIGITS[probed] @ _WEIGHTS + lengths.astype(np.uint64)
            firsts, lasts = (np.unique(each, return_index=True)[1] for each in (keys, keys[::-1]))
            starts = starts[np.union1d(firsts, len(keys) - 1 - lasts)]
        return {*starts[:most].tolist(), *starts[-(most or 0) :].tolist()}


def _holding(lines: pa.Array, words: Iterable[str]) -> np.ndarray:
    matches = compute.match_substring_regex(lines, "|".join(map(re.escape, words)))
    return np.flatnonzero(matches.to_numpy(zero_copy_only=False))
