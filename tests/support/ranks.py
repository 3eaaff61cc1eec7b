"""Real trainer ranks in real process groups, driven by the supervisor's own code, without Ray."""

import asyncio
import contextlib
import secrets

import torch
from safetensors.torch import load_file

from health import processes
from health.config import HealthConfig
from orchestrator import events
from orchestrator.export import LocalRank
from orchestrator.preflight import scratch_layout
from orchestrator.state import State
from orchestrator.trainers import Trainers
from workers.context import Context
from workers.forking import spare
from workers.models import pieces
from workers.models.source import ModelFacts, find_model
from workers.samples import Batch
from workers.store import write_shard
from workers.trainers.config import TrainerConfig
from workers.trainers.host import TrainerHost
from workers.trainers.messages import Form, Lesson

TEMPERATURE = 0.8
PROBE = (3, 9, 4, 17, 5, 11, 2)


@contextlib.contextmanager
def running_spare(folder):
    launch = secrets.token_hex(5)
    process = spare.start(launch, "llama", TrainerConfig(backend="megatron").rank_class, folder / "spare.log")
    try:
        yield launch
    finally:
        process.kill()
        process.wait()


class Bench:
    """One history of steps and checkpoints, which teams of any layout may continue."""

    def __init__(self, launch, home, model):
        home.mkdir(exist_ok=True)
        self.layout, self.state = scratch_layout(home), State()
        source, facts = find_model(str(model)), ModelFacts(512, (), 0, PROBE)
        self.context = Context(
            str(home), launch, "secret-of-the-test", source, facts, 0, True, "cpu", HealthConfig(), {}
        )
        self.record(events.Planned(events.Plan({"checkpoint.keep": 9}, {}, "", None, source, "")))

    def record(self, event):
        self.state.apply(event, 0)

    @contextlib.asynccontextmanager
    async def team(self, **options):
        config = TrainerConfig(**{"weight_decay": 0.1, "clip_grad": 0.5, "adam_eps": 1e-4, "threads": 1} | options)
        self.hosts = [
            TrainerHost(processes.identify("trainer_actor", rank), self.context, "127.0.0.1", config, TEMPERATURE)
            for rank in range(config.world_size)
        ]
        self.trainers = Trainers(list(map(LocalRank, self.hosts)), config, self.layout, lambda: self.state, self.record)
        try:
            self.record(events.Diverged("a new team"))
            await self.trainers.restore()
            yield self
        finally:
            await asyncio.gather(*(child.dismiss() for host in self.hosts for child in host.children.values()))

    async def step(self, groups, lr=1e-3, max_tokens=30):
        lesson = Lesson((write_shard(self.layout, "", groups),), lr, max_tokens, skip=False)
        self.record(events.Stored(Batch(0, 0, lesson.shards, 0, {})))
        outcome, *_ = await self.trainers.train(self.state.weights, lesson)
        self.record(events.Committed(events.Step(lesson, outcome.weights, 0, 0, 0, True), outcome.metrics))
        return outcome.metrics

    async def save(self):
        self.record(await self.trainers.save(self.state.weights, secrets.token_hex(4)))

    async def whole(self, foreign=False):
        """The weights as engines get them, and the probe's log-probabilities."""
        form, version = Form(foreign=foreign), self.state.weights
        packed = await self.trainers.pack(version, form)
        path = await self.trainers.publish(version, form, packed, processes.this_machine())
        return {name: tensor.clone() for name, tensor in load_file(path).items()}, packed.probe

    def moments(self, like):
        """From the last checkpoint's files."""
        whole = {
            f"{m}.{name}": torch.full_like(t, torch.nan) for m in ("exp_avg", "exp_avg_sq") for name, t in like.items()
        }
        checkpoint = self.state.checkpoints[-1]
        folder = self.layout.checkpoints / checkpoint.name
        pieces.fill(whole, pieces.read(str(folder / name) for name in checkpoint.files("optimizer")))
        return whole
