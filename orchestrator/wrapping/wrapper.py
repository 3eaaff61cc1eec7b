"""The launcher of `wrap`: attempt after attempt, each from the newest whole checkpoint."""

import asyncio
import contextlib
import functools
import secrets
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from health.config import HealthConfig, MetricsConfig
from health.diagnosis import of_exception
from health.faults import Fault, FaultError, Incident, Refusal
from health.probes import StallWatch, expires, within
from health.stacks import read_stacks
from health.text import hide, redact
from orchestrator import config as configs
from orchestrator import events, folder, launcher, metrics_file
from orchestrator.config import Settings
from orchestrator.journal import Journal
from orchestrator.link import Ending
from orchestrator.progress import say
from orchestrator.state import Wrapping
from orchestrator.troubles import Trouble, judge, save_stacks
from orchestrator.wrapping import autopsy, vetting
from orchestrator.wrapping.attempt import STALL_MARGIN, Attempt
from orchestrator.wrapping.dialect import Dialect, News
from orchestrator.wrapping.ledger import Ledger
from orchestrator.wrapping.premises import Premises, Survey
from workers.shell import Notice

_DEFAULTS: Settings = {"health.stall_timeout": 120.0, "health.startup_timeout": 3600.0}
_LEARNT_AFTER = 2
_CHORE_SECONDS = 2.0
_HEAD_LOST = Fault(
    "crash", "it no longer answers", advice="Start the cluster again at the same address.", role="ray_head"
)


def wrap(
    command: Sequence[str],
    run_dir: Path,
    overrides: list[str],
    kind: str | None,
    progress: str | None,
    keep: int | None,
) -> int:
    hide(vetting.secrets_in(command))
    settings = _DEFAULTS | configs.read_overrides(overrides, Path.cwd())
    for key in (key for key in settings if not key.startswith(("health.", "metrics."))):
        raise Refusal(f"wrap takes only settings of health and metrics, not {key}.")
    dialect = vetting.dialect_of(command, kind, progress)
    if keep is not None and (keep < 1 or dialect.kind != "slime"):
        raise Refusal("--keep takes a number from 1, and is for slime's checkpoints alone.")
    if dialect.kind == "generic" and vetting.hides_slime(command):
        say("Warning: slime's flags are inside a script, so its resume cannot be checked. Wrap train.py itself.")
    return launcher.launch(run_dir, functools.partial(Wrapper, dialect, settings, keep))


class Wrapper(launcher.Launcher):
    _owns_the_terminal = False

    def __init__(
        self, dialect: Dialect, settings: Settings, keep: int | None, claim: folder.Claim, holder: folder.Holder
    ) -> None:
        super().__init__(claim, holder)
        earlier = self._before.wrapping.job if self._before.wrapping else None
        if self._before.plan or (earlier and (earlier.kind, earlier.saves_to) != (dialect.kind, dialect.saves_to)):
            raise Refusal(f"{self._layout.root} is of another run, or of one that saves elsewhere. Give a new folder.")
        self._dialect, self._keep = dialect, keep
        self._health = configs.section(HealthConfig, "health", settings)
        self._metrics = configs.section(MetricsConfig, "metrics", settings)
        tag, name = (earlier.tag, earlier.name) if earlier else (secrets.token_hex(16), "")
        shown = tuple(map(redact, dialect.command))
        self._job = events.Job(dialect.kind, shown, tag, dialect.num_rollout, dialect.saves_to, settings, name)
        self._premises, self._ledger = Premises(tag, self._layout), Ledger(self._layout)
        self._pace, self._rollouts = StallWatch(self._health.stall_timeout, STALL_MARGIN), 0
        self._journal: Journal | None = None
        self._unwritten: list[events.Event] = []
        self._state = self._before
        self._attempt: Attempt | None = None
        self._swept = False
        self._noticed_at: float | None = None
        self._stacks: str | None = None
        self._trained: int | None = None
        """The next rollout that this attempt is to finish, if that is known."""
        self._figures: dict[int | None, dict[str, float]] = {}

    @property
    def _wrapping(self) -> Wrapping:
        assert self._state.wrapping is not None
        return self._state.wrapping

    def _is_finished(self) -> bool:
        return self._before.wrapping is not None and self._dialect.num_rollout <= self._before.wrapping.job.num_rollout

    def _record(self, *news: events.Event) -> None:
        """A full disk under the run folder does not end the job. The events wait until there is room."""
        self._unwritten += news
        try:
            self._journal = self._journal or Journal.take_over(self._layout.journal)
            self._journal.append(*self._unwritten)
        except OSError:
            if not self._admitted:
                raise
            self._layout.reserve.unlink(missing_ok=True)
            self._journal = None
        else:
            self._unwritten = []
        for event in news:
            self._state.apply(event, time.time())

    async def _work(self) -> Ending:
        self._serve_metrics(self._metrics, Path(self._job.saves_to or self._layout.root))
        await self._premises.sweep()  # What a launcher that was killed has left. Its cluster may be gone for good.
        self._premises.forget_ray()
        below: int | None = None
        while True:
            try:
                fault = await self._run_once(below)
            except (FaultError, OSError) as error:
                fault = of_exception(error).of(self._identity)
                if not self._admitted:
                    raise Refusal(f"Cannot start the job: {fault.cause}. {fault.advice}") from error
            if fault is None:
                return Ending(finished=True)
            incident = await self._react(fault)
            if incident.action == "stop" or not await self._wait_for(incident):
                return Ending(fault=incident.fault)
            below = self._wrapping.saved_steps if incident.action == "roll back" else None

    async def _run_once(self, below: int | None) -> Fault | None:
        dialect, before = self._dialect, self._state.wrapping
        first, known = not (before and before.attempts), before.saved_steps if before else 0
        resume = await asyncio.to_thread(dialect.resume, self._job, first=first, known=known, below=below)
        if not self._admitted:
            self._begin(events.Wrapped(self._job))
        await self._note_checkpoint()
        steps = self._state.steps if resume.steps is None else resume.steps
        self._record(self._ledger.attempted(steps, resume.lost))
        metrics_file.write_last(self._layout, self._state)
        if dialect.kind == "slime" and 0 < dialect.num_rollout <= steps:
            return None
        log, self._figures, self._trained = self._layout.log("attempt", self._wrapping.attempts), {}, resume.steps
        self._attempt = attempt = Attempt(dialect, resume, self._job.tag, log, self._hear)
        self._swept = False
        await attempt.start(self._premises.environment())
        self._staff()
        chores = asyncio.create_task(self._mind(attempt))
        try:
            return await self._explain(
                attempt, await attempt.follow(self._health, self._pace, self._patience, self._staff)
            )
        finally:
            chores.cancel()

    async def _explain(self, attempt: Attempt, fault: Fault | None) -> Fault | None:
        self._noticed_at, self._stacks, survey = time.time(), None, Survey()
        if fault and fault.kind == "hang":
            local, survey = await asyncio.gather(read_stacks(attempt.crew), self._premises.examine())
            others = [p for p in survey.processes if p.stacks and p.pid not in {own.pid for own in attempt.crew}]
            stacks = local + "".join(f"== {p.title}, pid {p.pid} on {p.node}\n{p.stacks}\n" for p in others)
            self._stacks = save_stacks(self._layout, attempt.child.process, stacks)
        fault = await attempt.end() or fault
        if attempt.own_ray:
            self._premises.forget_ray()
        await self._note_checkpoint()
        if fault:
            return autopsy.of_stall(fault, attempt, survey) if fault.kind == "hang" else fault
        if attempt.child.status[0] == 0 and not attempt.failed and not self._is_short(attempt):
            self._note_the_rest(attempt)
            return None
        if not await self._premises.head_answers():
            if attempt.rollouts or self._rollouts:
                return _HEAD_LOST
            self._premises.forget_ray()  # More likely its own, which went with it.
        survey = await self._sweep(*autopsy.silent_actors(attempt), retain=True)
        if survey.forgotten and attempt.began >= 0:
            return structs.replace(_HEAD_LOST, cause="it died, and another has taken its place")
        fault = autopsy.of_end(attempt, survey, heals_engines=self._dialect.heals_engines)
        unloadable = fault.kind == "checkpoint" and self._dialect.kind == "slime" and not attempt.rollouts
        return structs.replace(fault, retryable=True) if unloadable and self._state.steps else fault

    async def _react(self, fault: Fault) -> Incident:
        notice = Notice(fault, self._identity, detected_at=self._noticed_at or time.time())
        incident = judge(Trouble(notice), self._state, self._id, stacks=self._stacks)
        self._noticed_at = self._stacks = None
        self._record(events.Noticed(incident), events.Staffed("job", []))
        return incident

    async def _wait_for(self, incident: Incident) -> bool:
        """Until the next attempt has a chance, with nothing of this one in its way."""
        if incident.action == "wait for room":
            await asyncio.sleep(min(1.0, self._health.disk_timeout))
            if not await within(self._health.disk_timeout, self._has_room):
                return False
        if not await within(self._health.capacity_timeout, self._premises.head_answers):
            return False
        if not self._swept:
            await self._sweep(retain=incident.action == "restart job")
        return True

    async def _has_room(self) -> bool:
        """For as much as the largest of the job's checkpoints, roughly."""
        wanted = Path(self._job.saves_to or self._layout.root)
        home = next(path for path in (wanted, *wanted.parents) if path.exists())
        sizes = [
            sum(f.stat().st_size for f in path.rglob("*") if f.is_file()) for path in sorted(home.glob("iter_*"))[-2:]
        ]
        return shutil.disk_usage(home).free > max(sizes, default=0) + 2 * folder.RESERVE_BYTES

    async def _sweep(self, *silent: str, retain: bool) -> Survey:
        survey = await self._premises.sweep(*silent, retain=retain)
        if survey.unreached:
            say(f"Warning: the job's leftovers could not be cleared on {', '.join(survey.unreached)}.")
        self._dialect.heals_engines |= survey.retained
        self._swept = not (survey.retained or survey.unreached)
        return survey

    async def _interrupt(self) -> bool:
        if (attempt := self._attempt) and hasattr(attempt, "child"):
            attempt.forward(self._stop_signal or signal.SIGTERM)
            await expires(attempt.child.ended, 0.6 * self._health.grace_period)
        return False

    async def _close(self) -> None:
        if self._attempt and hasattr(self._attempt, "child"):
            await self._attempt.end()
            await self._note_checkpoint()
        survey = await self._premises.sweep(seconds=self._health.grace_period / 3 if self._stop.is_set() else 90)
        if survey.unreached:
            say(f"Warning: the job's leftovers could not be cleared on {', '.join(survey.unreached)}.")
        elif await self._premises.head_answers():
            self._premises.forget_ray()

    def _patience(self) -> float:
        """Loose until its pace is known. A stall that returns at the same rollout may be slowness, so it is doubled."""
        if self._rollouts < _LEARNT_AFTER:
            return self._health.startup_timeout
        own = [i for i in self._state.incidents if i.launch == self._id and i.rollout_id == self._state.steps]
        return float(self._health.stall_timeout * 2 ** sum("stalled" in incident.fault.cause for incident in own))

    def _is_short(self, attempt: Attempt) -> bool:
        return self._dialect.is_short(attempt.began, self._state.steps)

    def _note_the_rest(self, attempt: Attempt) -> None:
        """Of a job that has finished, the last lines may be missing."""
        if self._dialect.kind == "slime" and self._dialect.num_rollout:
            self._hear(News(trained=self._dialect.num_rollout - 1))

    def _hear(self, news: News) -> None:
        attempt, state, happened = self._attempt, self._state, list[events.Event]()
        assert attempt is not None
        if news.name:
            self._job = structs.replace(self._job, name=news.name)
            happened.append(events.Wrapped(self._job))
        if news.metrics:
            self._figures.setdefault(news.began, {}).update(news.metrics)
        if news.phase and news.phase != state.phase:
            happened.append(events.Entered(news.phase))
        if (last := news.trained) is not None and (self._trained is None or last >= self._trained):
            counted = self._dialect.kind != "generic" and self._trained is not None
            for rollout_id in range(self._trained or 0, last + 1)[-1000:] if counted else [last]:
                figures = self._figures.pop(rollout_id, {}) | self._figures.pop(None, {})
                happened.append(self._ledger.progressed(rollout_id, figures))
            self._trained, self._rollouts = last + 1, self._rollouts + 1
            attempt.rollouts, attempt.moved_at = attempt.rollouts + 1, time.time()
        alive = news.began is not None or news.trained is not None or (news.sign and self._dialect.kind == "generic")
        if alive and state.status == "starting" and not happened:
            happened.append(events.Entered("train"))
        if alive and any(incident.recovered_at is None for incident in state.incidents[-3:]):
            happened.append(events.Recovered())
        if happened:
            self._record(*happened)
            metrics_file.write_last(self._layout, state)

    def _staff(self) -> None:
        assert self._attempt is not None
        for owner, crew in (
            ("launcher", [self._identity]),
            ("job", list(self._attempt.crew or [self._attempt.child.process])),
        ):
            if self._state.staff.get(owner) != crew:
                self._record(events.Staffed(owner, crew))

    async def _mind(self, attempt: Attempt) -> None:
        unanswered = 0
        while True:
            await asyncio.sleep(_CHORE_SECONDS)
            if attempt.rollouts:
                await self._note_checkpoint()
            unanswered = 0 if attempt.own_ray or await self._premises.head_answers() else unanswered + 1
            if unanswered >= 3:
                attempt.condemn(_HEAD_LOST)

    async def _note_checkpoint(self) -> None:
        with contextlib.suppress(OSError):
            steps = await asyncio.to_thread(self._dialect.saved_steps)
            if steps is not None and self._admitted and steps != self._wrapping.saved_steps:
                self._record(events.Checkpointed(steps))
                if self._keep:
                    await asyncio.to_thread(self._dialect.prune, self._keep)
