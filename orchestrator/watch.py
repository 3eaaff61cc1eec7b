"""Finding the faults that raise no exception: frozen, vanished, unreachable and stuck."""

import collections
from collections.abc import Iterator, Sequence

from health.config import HealthConfig
from health.faults import Fault
from health.probes import TICK, FreezeWatch, StallWatch, ticks
from health.processes import Process
from orchestrator.troubles import Trouble, frozen, hang
from orchestrator.worker import Worker
from workers.shell import Notice


class Watch:
    def __init__(self, config: HealthConfig) -> None:
        self._config = config
        self._own_eyes = FreezeWatch(config.frozen_timeout)
        self._stalls: dict[tuple[str, int], StallWatch] = collections.defaultdict(
            lambda: StallWatch(config.stall_timeout)
        )
        self._gone: set[Process] = set()

    def tick(self, workers: Sequence[Worker]) -> Iterator[Trouble]:
        known = [worker for worker in workers if worker.processes]
        for worker in workers:
            worker.silent += 1
        yield from map(Trouble, self._seen_from_outside(known))
        yield from map(Trouble, self._silent(known))
        for worker in known:
            if worker.role != "trainer_actor":
                yield from self._stalled((worker.role, worker.index), [worker])
        yield from self._stalled(("trainer_actor", 0), [worker for worker in known if worker.role == "trainer_actor"])

    def _seen_from_outside(self, workers: list[Worker]) -> Iterator[Notice]:
        sightings = [worker.pulse.sighting for worker in workers if worker.pulse and worker.silent < 4]
        sightings.append(self._own_eyes.tick(worker.identity for worker in workers))
        gone, before = {process for sighting in sightings for process in sighting.gone}, self._gone
        still = {process for sighting in sightings for process in sighting.frozen}
        self._gone = gone
        for worker in workers:
            if worker.identity in gone & before:  # Ray has had a tick in which to say why.
                worker.died()
            for process in still.intersection(worker.processes):
                yield frozen(process, self._config, worker.processes[-1] if process.foreign else None)

    def _silent(self, workers: list[Worker]) -> Iterator[Notice]:
        config, patience = self._config, ticks(1.5 * self._config.frozen_timeout)
        remote = {worker.identity.machine for worker in workers if not worker.identity.is_local}
        heard = {worker.identity.machine for worker in workers if worker.silent < patience}
        # If several machines all fall silent at once, the fault is more likely this one's.
        lost = remote - heard if len(remote) == 1 or remote & heard else set()
        for worker in workers:
            seconds = worker.silent * TICK
            if worker.identity.machine in lost and worker.cut:
                worker.blame(
                    Fault("crash", f"its node was lost: no connection to it for {seconds:g} s (ActorUnavailableError)")
                )
            elif worker.identity.machine in lost:
                yield hang(worker.identity, "its node has not answered", seconds)
            elif worker.cut and worker.silent >= patience:
                yield hang(worker.identity, "it has been unreachable", seconds, " (ActorUnavailableError)")
            elif worker.silent >= ticks(config.stall_timeout if worker.pulse else config.startup_timeout):
                yield hang(worker.identity, "stuck: it has not answered", seconds)

    def _stalled(self, key: tuple[str, int], team: list[Worker]) -> Iterator[Trouble]:
        """A team is stuck if none of it moves. Those who wait for the others are not to blame."""
        pulses = [worker.pulse for worker in team if worker.pulse]
        activities = {pulse.activity for pulse in pulses}
        watch = self._stalls[key]
        loose = self._config.startup_timeout if "starting" in activities else None
        heard = all(worker.silent < 4 for worker in team)  # Silence has its own deadline.
        busy, share = heard and bool(activities - {"idle"}), min((pulse.share for pulse in pulses), default=1.0)
        if watch.tick([pulse.progress for pulse in pulses], busy=busy, loose=loose, share=share):
            seconds = watch.seconds
            watch.reset()
            culprits = [pulse.suspect for pulse in pulses if pulse.activity in ("working", "starting")]
            if not culprits:
                what = "its ranks have waited for one another"
                absent = next((pulse for pulse in pulses if pulse.activity == "idle"), pulses[0])
                yield Trouble(hang(absent.processes[-1], what, seconds, needs="restart group"))
            yield from (Trouble(hang(process, "stuck: it has made no progress", seconds)) for process in culprits)
