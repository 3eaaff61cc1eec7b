"""Whole recipes: data, tools, dynamic sampling, KL, async, evaluation and export, under faults."""

import itertools
import json

import pytest
import torch
import transformers

from orchestrator import events
from tests.support import tiny
from tests.support.runs import SUPPORT
from tests.unit.test_data import as_table, write
from tests.unit.test_rewards import judge
from workers.store import read_groups

PLUGINS, ROWS = SUPPORT / "recipe.py", 11


@pytest.fixture(scope="module")
def recipe(made_once):
    def make(folder):
        tiny.make_model(folder / "model", words=["<calc>", "</calc>"])
        rows = [{"prompt": f"{n}+1" if n != 4 else "1" * 99, "answer": {"value": n + 1}} for n in range(ROWS)]
        write(folder / "a.parquet", rows[:6])
        write(folder / "b.csv", as_table(rows[6:]))

    home = made_once("recipe", make)
    return (
        *(f"model={home}/model", f"data.path=[{home}/a.parquet, {home}/b.csv]", "data.label_key=answer.value"),
        *("data.max_prompt_len=50", f"reward.path={PLUGINS}:score", "plugin_args={max_tool_calls: 2}"),
        *(f"rollout.custom_generate_function={PLUGINS}:generate", "rollout.async=true", "rollout.top_p=0.98"),
        *("rollout.dynamic_sampling_filter=nonzero_std", "rollout.over_sampling_batch_size=5"),
        *("trainer.kl_loss_coef=0.1", "trainer.use_tis=true", "trainer.num_steps_per_rollout=2"),
        *(f"eval.sets={{first: {home}/a.parquet, greedy: {{path: '{home}/b.csv@[:2]', temperature: 0}}}}",),
        *("eval.interval=3", "eval.n_samples_per_prompt=2", "export.interval=5", "checkpoint.keep=9"),
    )


def held(job, where):
    job.hold(where).wait_for(lambda view: view.state == "running" and (job.control / f"held-{where}").exists())
    return job


def check_history(run):
    """Every prompt once an epoch, with one outcome, from weights that are one step old."""
    steps = run.state.history
    batches = [read_groups(run.layout, step.lesson.shards) for step in steps]
    groups = list(itertools.chain(*batches))
    epochs = [{(g.file, g.line) for g in groups[at : at + ROWS]} for at in range(0, len(groups) - ROWS + 1, ROWS)]
    assert len(epochs) > 3 and all(len(epoch) == ROWS for epoch in epochs) and len(groups) == run.state.drawn
    assert all(bool(group.completions) != bool(group.filtered) for group in groups)
    indices = [each.index for group in groups for each in group.completions]
    assert indices == sorted(set(indices))
    versions = [run.events(events.Loaded)[0].weights] * 2 + [step.weights for step in steps]
    for batch, version in zip(batches, versions, strict=False):
        assert [each.weights for group in batch for each in group.completions] == [version] * 16
    return [each for group in groups for each in group.completions]


def test_the_recipe_uses_everything(undisturbed, recipe):
    run = undisturbed(*recipe)
    completions, rows = check_history(run), run.rows
    assert sum(0 in each.loss_mask for each in completions) > 10
    assert all((0 in each.loss_mask) == (each.attributes["tool_calls"] > 0) for each in completions)
    for key in ("rollout/filtered", "rollout/too_long", "rollout/put_back", "train/kl_loss", "rollout/reward/used"):
        assert sum(row[key] > 0 for row in rows) > 2, key
    assert [row["rollout/staleness"] for row in rows] == [0] + [1] * 7
    drift = [row["train/train_rollout_logprob_abs_diff"] for row in rows]
    assert drift[0] < 1e-5 < min(drift[1:])
    assert [row["rollout_id"] for row in rows if "eval/first-pass@2" in row] == [2, 5, 7]
    assert rows[0]["eval_before/first"] != rows[7]["eval/first"] and max(run.calls.values()) == 1
    greedy = [group for group in read_groups(run.layout, run.state.evaluation) if not group.file]
    assert [len({each.text for each in group.completions}) for group in greedy] == [1, 1]
    assert "1 of the 11 prompts are too long" in run.output and "a.parquet, row 5" in run.output
    assert sorted(path.name for path in run.layout.exports.iterdir()) == ["rollout-4", "rollout-7"]
    model, final = transformers.AutoModelForCausalLM.from_pretrained(run.layout.exports / "rollout-7"), run.tensors()
    assert all(torch.equal(parameter, final[name]) for name, parameter in model.named_parameters())
    assert final["step"] == 16


def test_the_recipe_killed_again_and_again_ends_the_same(job, undisturbed, recipe):
    reference = undisturbed(*recipe)
    job.script(
        "on_fork",
        """
        if "workers.models.weights" in sys.modules:
            from workers.models.exporter import Exporter
            def write(*args, real=Exporter.write):
                real(*args)
                if once("exported"):
                    os.kill(os.getpid(), 9)
            Exporter.write = write
        """,
    )
    job.hold("eval").launch(*recipe, "rollout.workers=2")
    strikes = {
        "eval": ["engine", "rollout"],
        6: ["generator"],
        12: ["engine", "trainer"],
        22: ["rollout", "supervisor"],
    }
    for where, roles in strikes.items():
        held(job, where)
        for role in roles:
            job.recovery(job.strike("kill", role))
    held(job, "eval").kill_everything()
    held(job.hold(45).resume("rollout.workers=1"), 45)
    job.recovery(job.lose_snapshots())
    job.recovery(job.strike("kill", "engine"))
    held(job, 58).wait_for(lambda view: "exporter/crash" in view.fault_counts)  # Or its death would go unseen.
    job.kill_everything()
    job.release().resume().finish_as(reference)
    check_history(job)
    assert ("exporter", "crash", "restart worker") in job.incidents
    for path in reference.layout.exports.glob("*/*"):
        assert (job.layout.exports / path.relative_to(reference.layout.exports)).read_bytes() == path.read_bytes()
    assert len(list(job.layout.exports.iterdir())) == 2
    assert len(job.events(events.Evaluated)) == 4


@pytest.mark.extended
def test_a_tool_that_fails_once_changes_nothing_and_costs_its_neighbours_no_tries(job, undisturbed, recipe):
    reference = undisturbed(*recipe)
    trained = [each.index for each in check_history(reference)]
    job.script(
        "twist",
        f"""
        import ctypes, time
        harms = {{
            {trained[0]}: lambda: 1 / 0,
            {trained[1]}: exit,
            {trained[20]}: lambda: ctypes.string_at(0),
            {trained[40]}: lambda: time.sleep(999),
            {trained[60]}: lambda: None,
        }}
        if sample.index in harms and not (marker := CONTROL / f"seen-{{sample.index}}").exists():
            marker.touch()
            harms[sample.index]()
            pause = 999
        """,
    )
    job.launch(*recipe, "rollout.tool_timeout=3", "reward.retries=1").finish_as(reference)
    assert len(list(job.control.glob("seen-*"))) == 5
    assert job.incidents == [
        ("generator", "sample", "retry"),
        ("generator", "crash", "restart worker"),
        ("generator", "sample", "restart worker"),
    ]


@pytest.mark.slow
def test_a_sample_that_a_plug_in_spoils_is_set_aside_with_the_reason(job, recipe):
    job.script(
        "twist",
        """
        import ctypes
        if sample.index == 0:
            sample.loss_mask.pop()
        if sample.index == 4:
            sample.tokens[0] = 10**6
        if sample.index == 8:
            ctypes.string_at(0)
        """,
    )
    job.launch(
        *recipe, "rollout.num_rollout=1", "data.shuffle=false", "reward.retries=0", "eval.before_train=no"
    ).finish()
    causes = [group.set_aside.cause for group in read_groups(job.layout, job.state.history[0].lesson.shards)[:3]]
    for row, (cause, words) in enumerate(zip(causes, ["loss_mask", "that the model has", "SIGSEGV"], strict=True), 1):
        assert words in cause and f"a.parquet, row {row}:" in cause
    assert job.rows[0]["rollout/set_aside"] == 3


@pytest.mark.slow
def test_a_group_reward_a_filter_and_a_remote_judge_survive_a_kill(job, undisturbed, assets):
    def answer(_, body):
        return 200, {"score": float(len(body["response"]) % 2), "label": int(body["label"])}

    with judge(answer) as url:
        settings = (
            *(f"reward.path={PLUGINS}:rank", "reward.group=true", "rollout.num_epoch=1", "rollout.stop=['7', '+']"),
            *(f"rollout.dynamic_sampling_filter={PLUGINS}:every_other", "rollout.top_k=9", f"reward.url={url}"),
            f"eval.sets={{remote: {{path: {assets}/data.jsonl, reward_type: remote_rm}}}}",
        )
        held(job.hold(9).launch(*settings), 9).recovery(job.strike("kill", "rollout"))
        job.finish_as(undisturbed(*settings))
    assert [row["rollout/filtered"] for row in job.rows] == [4] * 3
    assert 0 < job.rows[-1]["eval/remote"] == job.rows[-1]["eval/remote-pass@1"] < 1
    assert {group for group, count in job.calls.items() if count > 1} <= {9, 8, 10, 11, 12, 13, 14, 15}
    texts = [
        c.text for group in read_groups(job.layout, job.state.history[-1].lesson.shards) for c in group.completions
    ]
    assert any(text[-1] in "7+" for text in texts) and not any({"7", "+"} & set(text[:-1]) for text in texts)


@pytest.mark.slow
def test_rewards_that_are_all_the_same_are_told_of_at_once_and_cannot_be_filtered_for_ever(job):
    job.script("twist", "reward = 0").launch("rollout.dynamic_sampling_filter=nonzero_std", "rollout.max_filtered=3")
    job.finish(3)
    assert job.output.index("every reward is the same, 0") < job.output.index("the filter has dropped")
    assert "nothing can be learnt" in json.loads(job.command("status", job.layout.root, "--json").stdout)["warning"]
    job.script("twist", "").resume("rollout.num_rollout=1", "rollout.max_filtered=50").finish()
    assert job.view.warning is None
