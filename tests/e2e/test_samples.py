"""One bad sample."""

import json
import socket

import pytest

from tests.support.runs import SAMPLES
from workers.store import read_groups

SECRET = "sk-0123456789abcdef"


def test_what_a_retry_cures_changes_nothing(job, undisturbed):
    job.env["JUDGE_API_KEY"] = SECRET
    job.script(
        "twist",
        """
        import ctypes, os
        marker = f"{os.environ['TEST_CONTROL']}/seen-{sample.index}"
        if not os.path.exists(marker):
            open(marker, "w").close()
            if sample.index == 3:
                print(os.environ)
                raise RuntimeError("\\x1b[2J the judge refused the key " + os.environ["JUDGE_API_KEY"])
            if sample.index == 20:
                ctypes.string_at(0)
            if sample.index == 40:
                ctypes.PyDLL(None).sleep(1000)
            reward = {60: None, 61: float("nan")}.get(sample.index, reward)
        """,
    )
    job.launch("reward.timeout=4").finish_as(undisturbed())
    assert job.incidents[:3] == [
        ("reward", "sample", "retry"),
        ("reward", "crash", "restart worker"),
        ("reward", "sample", "restart worker"),
    ]
    assert {index for index, count in job.calls.items() if count > 1} == {3, 20, 40, 60, 61}
    assert "\x1b" not in job.output
    assert SECRET not in job.output
    assert not any(SECRET.encode() in path.read_bytes() for path in job.layout.root.rglob("*") if path.is_file())


def test_a_group_that_cannot_be_scored_is_set_aside_with_its_reason(job):
    job.script(
        "twist",
        """
        import ctypes
        if sample.index == 1:
            raise KeyError("answer")
        if sample.index == 17:
            ctypes.string_at(0)
        reward = {33: None, 49: float("inf")}.get(sample.index, reward)
        """,
    )
    job.launch("rollout.num_rollout=5", "checkpoint.interval=100").finish()
    groups = [group for step in job.state.history for group in read_groups(job.layout, step.lesson.shards)]
    assert [group.index for group in groups] == list(range(20))
    aside = {group.index: group.set_aside.cause for group in groups if not group.completions}
    assert list(aside) == [0, 4, 8, 12]
    for cause, word in zip(aside.values(), ["KeyError", "SIGSEGV", "None", "inf"], strict=True):
        assert word in cause
    assert [row["rollout/set_aside"] for row in job.rows] == [1, 1, 1, 1, 0]
    assert [action for _, _, action in job.incidents].count("set aside") == 4
    assert (job.calls[1], job.view.exact) == (3, False)


def test_a_broken_reward_stops_the_run_and_a_mended_one_resumes_it(job, undisturbed):
    job.script("twist", f"reward = 1 / (sample.index < {3 * SAMPLES}) * reward").launch().finish(3)
    assert "ZeroDivisionError" in job.output
    assert (job.view.rollout_id, job.view.diagnosis.kind) == (2, "sample")
    job.script("twist", "").resume().finish_as(undisturbed())


@pytest.mark.slow
def test_a_judge_that_is_down_for_a_while_is_waited_for(job, undisturbed):
    with socket.socket() as judge:
        judge.bind(("127.0.0.1", 0))
        job.script("twist", f"import socket\nif sample.index == 9: socket.create_connection({judge.getsockname()})")
        job.launch()
        job.wait_for(lambda _: (job.control / "calls").exists() and job.calls[9] > 4)
        judge.listen()
        job.finish_as(undisturbed())
    assert job.incidents == [("reward", "sample", "retry")]


@pytest.mark.extended
def test_killed_reward_processes_spend_no_budget(job, undisturbed):
    job.script(
        "twist",
        """
        import os
        if sample.index == 5 and open(os.environ["TEST_CONTROL"] + "/calls").read().split().count("5") < 5:
            os.kill(os.getpid(), 9)
        """,
    )
    job.launch("reward.retries=0").finish_as(undisturbed())
    assert job.incidents == [("reward", "crash", "restart worker")] * 4


@pytest.mark.slow
def test_an_async_plug_in_messages_and_a_prompt_that_is_too_long(job):
    rows = [{"text": [{"role": "user", "content": "1+" * n}], "metadata": {"n": n}} for n in (1, 2, 300, 4)]
    (job.home / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (job.home / "helper.py").write_text("def check(s): assert s.prompt == 'Q:' + '1+' * s.metadata['n'] + '\\nA:'")
    (job.home / "workers.py").write_text(
        "import asyncio, helper\n"
        "async def score(args, sample):\n"
        "    await asyncio.sleep(0)\n"
        "    helper.check(sample)\n"
        "    assert len(sample.tokens) == len(sample.prompt) + sample.response_length and sample.label is None\n"
        "    return sample.index % 2 == 0\n"
    )
    data = "data.path=chat.jsonl", "data.input_key=text", "data.apply_chat_template=yes"
    job.launch(*data, "reward.path=workers.py:score", "rollout.num_rollout=1", "data.shuffle=no").finish()
    assert job.rows[0]["rollout/raw_reward"] == 0.5
    assert (job.incidents, job.view.exact, job.rows[0]["rollout/too_long"]) == ([], True, 1)
    assert "1 of the 4 prompts are too long (over 511 tokens)" in job.output and "line 3, with 605" in job.output
