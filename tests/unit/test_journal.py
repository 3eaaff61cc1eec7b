"""The journal and the checkpoints, cut off at any byte and written to by rivals."""

import contextlib
import copy
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from health.faults import Fenced, Refusal
from orchestrator import events, folder, journal, metrics_file
from orchestrator.journal import Follower, Journal, history
from orchestrator.preflight import scratch_layout
from workers import records
from workers.layout import rollout_prefix
from workers.models.source import Model
from workers.records import is_intact
from workers.samples import Batch, WeightVersion
from workers.store import read_groups, write_shard
from workers.trainers.messages import Checkpoint, Lesson
from workers.trainers.snapshot import Label, Slot


class PowerCut(BaseException):
    pass


@contextlib.contextmanager
def cut_after(budget):
    """Each byte written, and each sync, rename or deletion, spends one. After the cut nothing more reaches the disk."""
    left = [budget]

    def spending(real):
        def call(*args, **options):
            left[0] -= 1
            if left[0] < 0:
                raise PowerCut
            return real(*args, **options)

        return call

    def write(descriptor, data, real=os.write):
        room, left[0] = max(0, left[0]), left[0] - len(data)
        written = real(descriptor, data[:room])
        if left[0] < 0:
            raise PowerCut
        return written

    patches = {name: spending(getattr(os, name)) for name in ("replace", "unlink", "rmdir", "pwrite")}
    patches |= dict.fromkeys(("fsync", "fdatasync"), spending(lambda _: None))
    with mock.patch.multiple(os, write=write, **patches), contextlib.suppress(PowerCut):
        yield


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as name, mock.patch.object(journal, "_ROLL_AT_BYTES", 0):
        yield scratch_layout(Path(name))


@pytest.fixture(scope="module")
def slot():
    slot = Slot(0, lambda: None)
    for descriptor in slot.descriptors:
        os.ftruncate(descriptor, 64)
    return slot


def holding(slot, steps):
    for descriptor in slot.descriptors:
        os.pwrite(descriptor, bytes([steps]), 63)
    slot.label = Label(WeightVersion(steps, digest := slot.model.checksum()), digest)
    return slot.version


def save(slot, layout, name, steps):
    return Checkpoint(name, holding(slot, steps), slot.save(layout.checkpoints / name, 0, 1).optimizer)


def is_whole(layout, checkpoint):
    files = checkpoint.files("model") | checkpoint.files("optimizer")
    return all(is_intact(layout.checkpoints / checkpoint.name / name, checksum) for name, checksum in files.items())


def plan(keep):
    return events.Planned(events.Plan({"checkpoint.keep": keep}, {}, "", None, Model("", None, "", ""), ""))


def advance(layout, writer, slot, told):
    """One move of the RL loop, through the product's own storage. `told` gets each commit that was acknowledged."""
    state = writer.state
    if state.steps // 2 > state.saved_steps // 2:
        checkpoint = save(slot, layout, f"{state.steps}-{writer.number}", state.steps)
        paths = folder.listing(layout)
        writer.append(events.Saved(checkpoint))
        folder.remove(folder.garbage(layout, paths, writer.state))
    elif state.batch is None:
        shard = write_shard(layout, rollout_prefix(state.lineage, state.steps), [])
        writer.append(events.Stored(Batch(state.drawn, state.drawn + 4, (shard,), 0, {})))
    else:
        row, lesson = {"rollout_id": float(state.steps)}, Lesson(state.batch.shards, 0.1, 1, False)
        end = state.metrics_end + len(metrics_file.row(row))
        step = events.Step(lesson, holding(slot, state.steps + 1), state.batch.end, end, 0.0, True)
        writer.append(events.Committed(step, row))
        told.append(step.weights.steps)
        metrics_file.write_last(layout, writer.state)


def check(layout, slot, told):
    state = Follower(layout.journal).state
    commits = [
        e.step.weights.steps
        for entry in history(layout.journal)
        for e in entry.events
        if isinstance(e, events.Committed)
    ]
    assert commits == list(range(1, state.steps + 1)), "a rollout was trained twice, or left out"
    assert len(set(told)) == len(told) and set(told) <= set(commits), "a finished step was lost"
    assert state.drawn == 4 * state.steps
    for checkpoint in state.checkpoints:
        assert is_whole(layout, checkpoint)
    replayable = state.steps_after(state.oldest_steps)
    assert len(replayable) == state.steps - state.oldest_steps
    for shards in [step.lesson.shards for step in replayable] + ([state.batch.shards] if state.batch else []):
        read_groups(layout, shards)
    return state


@given(budgets=st.lists(st.integers(0, 9000), min_size=1, max_size=6), keep=st.integers(1, 3))
def test_cut_anywhere_nothing_finished_is_lost_and_nothing_is_trained_twice(slot, budgets, keep):
    with new_folder() as layout:
        Journal.take_over(layout.journal).append(plan(keep))
        told, follower = [], Follower(layout.journal)
        for budget in budgets:
            with cut_after(budget):
                writer = Journal.take_over(layout.journal)
                while True:
                    advance(layout, writer, slot, told)
            follower.poll()
            assert follower.state == (state := check(layout, slot, told))
        metrics_file.write_last(layout, state)
        assert layout.metrics.read_text() == "".join(f'{{"rollout_id": {n}}}\n' for n in range(state.steps))


@given(turns=st.lists(st.integers(-1, 3), max_size=40))
def test_old_writers_that_wake_up_are_fenced(slot, turns):
    with new_folder() as layout, cut_after(10**9):
        writers, told = [Journal.take_over(layout.journal)], []
        writers[0].append(plan(2))
        for turn in turns:
            if turn < 0:
                writers.append(Journal.take_over(layout.journal))
            elif (writer := writers[-1 - turn % len(writers)]) is writers[-1]:
                advance(layout, writer, slot, told)
            else:
                before = copy.deepcopy(Follower(layout.journal).state)
                with pytest.raises(Fenced):
                    writer.append(events.Rewound(0)) if writer._file.closed else advance(layout, writer, slot, told)
                assert Follower(layout.journal).state == before
            check(layout, slot, told)


def test_damage_in_the_middle_is_not_taken_for_a_torn_end(tmp_path):
    writer = Journal.take_over(tmp_path)
    for event in (plan(2), events.Diverged("this"), events.Recovered()):
        writer.append(event)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"this", b"that"))
    with pytest.raises(Refusal, match="is damaged at byte"):
        Follower(tmp_path)


@given(file=st.sampled_from(["model", "optimizer"]), length=st.integers(0, 63))
def test_a_checkpoint_that_is_short_is_not_loaded(slot, file, length):
    with new_folder() as layout, cut_after(10**9):
        checkpoint = save(slot, layout, "one", 1)
        os.truncate(layout.checkpoints / "one" / f"{file}.safetensors", length)
        assert not is_whole(layout, checkpoint)


def test_a_file_that_fails_half_way_leaves_the_old_one(tmp_path):
    def failing():
        yield b"new"
        raise OSError

    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError):
        records.write_whole(path, failing())
    assert [(entry, entry.read_bytes()) for entry in tmp_path.iterdir()] == [(path, b"old")]
