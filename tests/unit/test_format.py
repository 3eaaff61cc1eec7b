"""A run folder of each released format must open in every later release. Never write the folders in tests/data anew."""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest

from health import processes
from health.faults import Refusal
from orchestrator import config as configs
from orchestrator import events, metrics_file, planning
from orchestrator.folder import FORMAT, Claim, Holder, open_folder
from orchestrator.journal import Follower, history
from orchestrator.status import read_view
from workers import attributes
from workers.data.corpus import permute
from workers.engines.embedded.sampling import noise
from workers.store import read_groups

DATA = Path(__file__).parents[1] / "data"


def test_format_1_opens_whole(tmp_path):
    layout = open_folder(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    view, state = read_view(layout), Follower(layout.journal).state
    assert (view.state, view.rollout_id, view.checkpoint, view.weights, view.exact) == ("stopped", 1, 0, "x2", False)
    assert [(i.fault.cause, i.action, bool(i.recovered_at)) for i in view.incidents] == [
        ("killed by SIGKILL", "restart worker", True)
    ]
    assert (state.drawn, state.lineage, configs.build(state.settings).reward.type) == (4, 1, "math")
    kept, aside = read_groups(layout, state.history[-1].lesson.shards)
    assert (kept.rewards, kept.completions[0].tokens, aside.set_aside.cause) == ([1.0], [3], "too long")
    metrics_file.rebuild(layout)
    assert layout.metrics.stat().st_size == state.metrics_end


def test_a_run_of_format_1_keeps_its_meaning_and_is_marked_before_it_is_written_to(tmp_path):
    claim = Claim(shutil.copytree(DATA / "format-1", tmp_path / "run"), Holder("0", processes.identify("launcher")))
    state = Follower(claim.layout.journal).state
    config = planning.intend(planning.Command(None, []), state).config
    assert (config.data.tool_key, config.reward.type_key) == (None, None)
    with pytest.raises(Refusal, match=r"trainer\.kl_loss_coef was 0\.0"):
        planning.intend(planning.Command(None, ["trainer.kl_loss_coef=1"]), state)
    claim.mark()
    assert json.loads(claim.layout.marker.read_text()) == {"format": FORMAT}


def test_format_2_opens_whole(tmp_path):
    layout = open_folder(shutil.copytree(DATA / "format-2", tmp_path / "run"))
    view, state = read_view(layout), Follower(layout.journal).state
    assert (view.rollout_id, view.last_metrics["eval/aime"], view.warning) == (2, 0.5, "every reward is the same")
    assert (state.frontier, state.evaluated, state.exported) == ((4, 8, 3), True, 3)
    assert (state.history[-1].lesson.rates, planning.config_of(state.plan).rollout.ahead) == ((1e-6, 2e-6), True)
    assert (view.totals["tokens"], view.trend[-1].rollout_id) == (9, 2)
    kept, dropped = read_groups(layout, state.batch.shards)
    assert (kept.completions[0].trainable, dropped.filtered) == ([0], "equal rewards")
    assert attributes.unpack(kept.completions[0].attributes) == {"calls": {1: (2,)}}
    metrics_file.rebuild(layout)
    assert layout.metrics.stat().st_size == state.metrics_end


def test_a_wrapped_jobs_folder_of_format_2_opens_whole(tmp_path):
    layout = open_folder(shutil.copytree(DATA / "format-2-wrap", tmp_path / "run"))
    view = read_view(layout)
    assert (view.state, view.rollout_id, view.num_rollout, view.checkpoint) == ("stopped", 0, 9, 0)
    assert [(incident.action, incident.lost) for incident in view.incidents] == [
        ("restart job", "the optimizer's state")
    ]
    assert [row["rollout_id"] for row in metrics_file.rows_of(layout)] == [0]


def test_the_newest_formats_folders_have_every_event():
    entries = [entry for folder in DATA.glob(f"format-{FORMAT}*") for entry in history(folder / "journal")]
    assert {type(event) for entry in entries for event in entry.events} == set(get_args(events.Event))


def test_a_resumed_run_draws_the_same_prompts_and_noise():
    assert [permute(place, 10, "1234/0") for place in range(10)] == [4, 7, 1, 5, 3, 8, 9, 6, 0, 2]
    assert noise(1234, 5) == 0.6527917154768524
