"""What supervision costs: the same engine and trainer in one process, with one copy of the weights."""

import os
import statistics
import time

import transformers

from benchmarks import runs
from benchmarks import work as works
from benchmarks.timing import spread
from health.config import HealthConfig
from health.limits import cores
from orchestrator.preflight import scratch_layout
from workers.context import Context
from workers.engines.embedded.decoders import make_decoder
from workers.engines.embedded.scheduler import Scheduler, Sequence
from workers.engines.messages import Chunk, Request
from workers.forking.inside import owner
from workers.models import weights
from workers.models.source import ModelFacts, find_model
from workers.records import checksum
from workers.samples import Completion, Group, Status, WeightVersion
from workers.store import write_shard
from workers.trainers.config import TrainerConfig
from workers.trainers.messages import Lesson
from workers.trainers.snapshot import Slot
from workers.trainers.torch_rank import TorchRank


def bare(home, rollouts):
    """With the run's own seeds, so the work is the same."""
    model, layout, work = find_model(works.MODEL), scratch_layout(home), works.SHORT
    context = Context(str(home), "", "", model, ModelFacts(8192, (), 0), 0, True, "cpu", HealthConfig(), {})
    owner.descriptors = [-1, *(slot := Slot(0, int)).descriptors]
    (rank := TorchRank(context, TrainerConfig(threads=cores()), 1.0, 0)).join("", "")
    rank.load_pretrained(0)
    decoder, text = (
        make_decoder(weights.read_config(model.folder()), "cpu"),
        transformers.AutoTokenizer.from_pretrained(works.MODEL),
    )
    for name, tensor in weights.tensors_of(decoder.model).items():
        tensor.data = rank._slots[0][0][name]
    high, rows = int(checksum([b"1234"]), 16) % 2**22 << 40, iter(enumerate(works.rows(work)))
    for step in range(rollouts):
        (engine := Scheduler(decoder, 256, lambda chunks: [s.deliver(chunk) for s, chunk in chunks])).weights = ""
        drawn = []
        for number, row in (next(rows) for _ in range(works.PROMPTS)):
            drawn.append(
                (row, prompt := text.encode(row["prompt"]), results := [Chunk() for _ in range(works.SAMPLES)])
            )
            for seed, result in enumerate(results, high + number * works.SAMPLES):
                engine.submit(
                    Sequence(Request("", "", prompt, work.tokens, 1.0, seed, (text.eos_token_id,)), result.extend)
                )
        while not all(result.finish for *_, results in drawn for result in results):
            engine.step()
        groups = [
            Group(n, n, "", prompt, [scored(text, row, r) for r in results])
            for n, (row, prompt, results) in enumerate(drawn)
        ]
        rank.backward(lesson := Lesson((write_shard(layout, "", groups),), work.lr, 2048, skip=False), 0, step)
        rank.step(lesson, 0, step + 1)
        yield {"time": time.time(), "reward": statistics.fmean(reward for group in groups for reward in group.rewards)}
    for descriptor in slot.descriptors:
        os.close(descriptor)


def scored(text, row, result):
    reward = works.closeness(text.decode(result.tokens, skip_special_tokens=True), row["label"])
    return Completion(0, WeightVersion(0, ""), result.tokens, result.log_probs, Status.COMPLETED, "", reward)


def overhead(args):
    """The two take turns, since a shared machine's speed drifts. Each turn spans one checkpoint interval."""
    config, pairs = works.write(home := args.folder / "overhead"), []
    for _ in range(args.repeats):
        whole, alone = runs.finished(config, "ours", 12)[1:], list(bare(home, 12))[1:]
        assert [round(row["reward"], 6) for row in alone] == [round(row["rollout/raw_reward"], 6) for row in whole]
        pairs.append([statistics.fmean(runs.gaps(rows)) for rows in (alone, whole)])
    (alone, whole), extra = zip(*pairs, strict=True), [100 * (b / a - 1) for a, b in pairs]
    print(f"bare {spread(alone)}; supervised {spread(whole)}; {spread(extra, '%')} more")
