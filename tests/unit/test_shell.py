"""Calls that may arrive twice, or from a supervisor that has been replaced."""

import asyncio
from types import SimpleNamespace

import pytest

from health.config import HealthConfig
from health.faults import Fenced
from health.processes import identify
from workers.shell import Shell


class Counter(Shell):
    runs = 0

    async def count(self, divisor):
        self.runs += 1
        await asyncio.sleep(0.01)
        return self.runs // divisor


def with_shell(scenario):
    async def run():
        await scenario(Counter(identify("test"), SimpleNamespace(env={}, health=HealthConfig()), ""))

    asyncio.run(run())


def test_a_call_runs_once_however_it_is_repeated():
    async def scenario(shell):
        together = await asyncio.gather(shell.call((1, 1), 1, "count", 1), shell.call((2, 1), 2, "count", 1))
        again, anew = await shell.call((2, 1), 2, "count", 1), await shell.call((2, 1), 3, "count", 1)
        assert [reply.value for reply in (*together, again, anew)] == [1, 1, 1, 2]

    with_shell(scenario)


def test_an_earlier_supervisor_is_refused():
    async def scenario(shell):
        await shell.call((3, 2), 1, "count", 1)
        for stale in (shell.call((2, 9), 2, "count", 1), shell.call((3, 1), 3, "count", 1), shell.pulse(2, [], [])):
            with pytest.raises(Fenced):
                await stale
        assert shell.runs == 1

    with_shell(scenario)


def test_a_fault_is_told_until_it_has_been_journalled():
    async def scenario(shell):
        reply = await shell.call((1, 1), 1, "count", 0)
        (notice,) = reply.pulse.notices
        assert reply.failed and "ZeroDivisionError" in notice.fault.cause
        assert (await shell.pulse(2, [], [])).notices == [notice]
        assert (await shell.pulse(2, [], [notice.id])).notices == []

    with_shell(scenario)
