"""What a run relies on in an engine, asked of each real one through its actor and the rollout's router."""

import asyncio
import contextlib
import ipaddress
import itertools
import pkgutil
import signal

import httpx
import psutil
import pytest
import tokenizers
import torch
import transformers
from msgspec import structs
from safetensors.torch import save_file

from health import processes
from health.faults import FaultError
from health.probes import StallWatch
from tests.engines.conftest import settings_for
from tests.support.ranks import PROBE, Bench, running_spare
from tests.support.runs import paused
from tests.unit.test_engine import assert_matches
from workers.engines.broadcaster import Broadcaster
from workers.engines.client import REFUSED, WRONG_WEIGHTS, EngineError
from workers.engines.config import EngineConfig
from workers.engines.dialect import client_class
from workers.engines.messages import Chunk, Request, Terms, Update
from workers.engines.router import Router
from workers.engines.stops import Stops
from workers.models import weights
from workers.records import checksum
from workers.shell import Shell

FOREIGN = ["sglang", "sglang-0.5", "vllm"]


def on(*engines):
    groups = [pytest.param(engine, marks=pytest.mark.xdist_group(engine)) for engine in engines]
    return pytest.mark.parametrize("engine", groups, indirect=True)


every = on("embedded", *FOREIGN)


class Engine:
    def __init__(self, name, context, home):
        self.name, self.context, self.home, self._seeds = name, context, home, itertools.count(1)
        self.config = EngineConfig(**settings_for(name), threads=1)
        identity, terms = processes.identify("engine_actor"), Terms(colocated=True, rounds=False)
        self.host = pkgutil.resolve_name(self.config.host_class)(identity, context, "127.0.0.1", terms)
        self.shell = Shell(processes.identify("rollout"), context, "127.0.0.1")
        self.router = Router(self.shell, 64)

    def draw(self, without=None):
        """New weights, as a trainer packs them."""
        torch.manual_seed(seed := next(self._seeds))
        model = transformers.AutoModelForCausalLM.from_config(weights.read_config(self.context.model.name)).eval()
        tensors = {name: t.detach() for name, t in weights.tensors_of(model).items() if name != without}
        save_file(tensors, path := self.home / f"{seed}.safetensors")
        logits = model(torch.tensor([PROBE])).logits[0]
        probe = logits.log_softmax(1)[range(len(PROBE) - 1), PROBE[1:]].tolist()
        digest = weights.digest(tensors) if self.name == "embedded" else checksum([path.read_bytes()])
        return model, Update(str(path), digest, digest, probe)

    async def ready(self):
        self.endpoint, _ = await self.host.start(self.config)
        self.model, self.update = self.draw()
        assert await self.host.load(self.update) is None
        await self.router.route([self.endpoint], 1, 0)

    def request(self, seed=0, **changes):
        prompt = [2 + seed % 3, 7, 13] + [9] * 40  # Longer than a block of a prefix cache.
        return structs.replace(Request(f"{seed:016d}", self.update.weights, prompt, 12, 0.7, seed, (0, 5)), **changes)

    async def generates_right(self):
        requests = [self.request(seed) for seed in range(12)]
        results = await asyncio.gather(*(self.router.generate(request, 0) for request in requests))
        for request, result in zip(requests, results, strict=True):
            assert_matches(self.model, request, result)
        return results

    @contextlib.asynccontextmanager
    async def stream(self, request, secret=None):
        client = client_class(self.config.backend)(self.endpoint.url, secret or self.context.secret)
        async with contextlib.aclosing(client.generate(request)) as chunks:
            try:
                yield chunks
            finally:
                await client.close()

    async def refusal(self, request, secret=None):
        with pytest.raises(EngineError) as error:
            async with self.stream(request, secret) as chunks:
                async for _ in chunks:
                    pass
        return error.value.status

    def tree(self):
        return [root := psutil.Process(self.endpoint.process.pid), *root.children(recursive=True)]


@pytest.fixture(scope="module")
def started(request, assets, tmp_path_factory):
    home = tmp_path_factory.mktemp("contract")
    with running_spare(home) as launch, asyncio.Runner() as runner:
        engines = {}

        async def get(name):
            for other in [other for other in engines if other != name]:
                await close(engines.pop(other))
            if name not in engines:
                context = Bench(launch, home / name, assets / "model").context
                health = structs.replace(context.health, lease=1e6)
                engines[name] = Engine(name, structs.replace(context, deterministic=False, health=health), home / name)
            await engines[name].ready()
            return engines[name]

        async def close(engine):
            await engine.router.route([], 1, 0)
            for child in [*engine.host.children.values(), *engine.shell.children.values()]:
                await child.dismiss()

        yield runner, get
        for engine in engines.values():
            runner.run(close(engine))


@pytest.fixture
def engine(request, started):
    runner, get = started
    (engine := runner.run(get(request.param))).run = runner.run
    return engine


@every
def test_log_probs_match_transformers_before_and_after_an_update(engine):
    before = engine.run(engine.generates_right())
    assert {result.finish for result in before} == {"stop", "length"}
    assert len({tuple(result.tokens) for result in before}) > 6
    engine.run(engine.ready())
    assert engine.run(engine.generates_right()) != before  # The same prompts, so a stale prefix cache would show.


@every
def test_top_k_top_p_and_stop_strings_shape_a_response(engine):
    def ranks(**shape):
        result = engine.run(
            engine.router.generate(request := engine.request(temperature=2.0, stop_tokens=(), **shape), 0)
        )
        logits = engine.model(torch.tensor([request.input_ids + result.tokens])).logits[
            0, len(request.input_ids) - 1 : -1
        ]
        return (logits > logits[range(len(logits)), result.tokens, None]).sum(1).tolist(), result.tokens

    assert max(ranks(top_k=2)[0]) <= 1 < max(ranks()[0])
    places, greedy = ranks(top_p=0.001)
    assert set(places) == {0}
    tokenizer = tokenizers.Tokenizer.from_file(f"{engine.context.model.name}/tokenizer.json")
    stops = Stops(tokenizer, [tokenizer.decode(greedy[:3], skip_special_tokens=False)])
    result = engine.run(engine.router.generate(engine.request(top_k=1, stop_tokens=(), max_new_tokens=300), 0, stops))
    assert (result.tokens, len(result.log_probs), result.finish) == (greedy[:3], len(greedy[:3]), "stop")
    assert engine.shell._notices == {}


@on("embedded", "sglang", "vllm")
def test_a_seed_decides_the_sample(engine):
    first, second = (engine.run(engine.generates_right()) for _ in range(2))
    assert [result.tokens for result in first] == [result.tokens for result in second]


@on(*FOREIGN)
def test_a_server_that_ignores_seeds_is_refused_for_a_deterministic_run(engine):
    with pytest.raises(FaultError, match="seeds") if engine.name == "sglang-0.5" else contextlib.nullcontext():
        engine.run(engine.host._check_seeds(engine.update.weights))
    assert engine.run(engine.host._client.misfit()) is None


@on(*FOREIGN)
@pytest.mark.parametrize("how", ["paused", "frozen"])
def test_a_server_that_answers_and_does_not_generate_is_found(engine, how, monkeypatch):
    async def scenario():
        engine.host._notices.clear()
        with contextlib.ExitStack() as stack:
            if how == "paused":
                await engine.host._client.pause()
            else:
                stack.enter_context(paused(next(p for p in engine.host.roster() if p.role == "scheduler")))
            while not engine.host._notices:
                await asyncio.sleep(0.1)
        return engine.host._notices.popitem()[1]

    monkeypatch.setattr(engine.host, "_generation", StallWatch(2))
    notice = engine.run(scenario())
    assert (notice.fault.kind, notice.process) == ("hang", engine.endpoint.process)


@every
def test_a_response_may_fill_the_context_and_a_longer_one_is_refused(engine):
    room = engine.context.facts.context_length - engine.config.context_margin
    request = engine.request(input_ids=[3] * (room - 8), max_new_tokens=8, stop_tokens=(0,))
    assert_matches(engine.model, request, engine.run(engine.router.generate(request, 0)))
    assert engine.run(engine.refusal(engine.request(input_ids=[3] * 600))) == REFUSED


@every
def test_no_sample_comes_from_other_weights(engine):
    assert engine.run(engine.refusal(engine.request(weights="0" * 32))) == WRONG_WEIGHTS


@every
def test_an_update_ends_the_requests_under_way(engine):
    async def scenario():
        result = Chunk()
        # Almost greedy, on a token that the model repeats, so that it does not end by itself.
        async with engine.stream(engine.request(max_new_tokens=400, temperature=0.01, stop_tokens=())) as chunks:
            result.extend(await anext(chunks))
            _, update = engine.draw()
            updating = asyncio.create_task(engine.host.load(update))
            with contextlib.suppress(EngineError):
                async for chunk in chunks:
                    result.extend(chunk)
            assert await updating is None
        return result

    result, request = engine.run(scenario()), engine.request(temperature=0.01)
    logits = engine.model(torch.tensor([request.input_ids + result.tokens])).logits[0, len(request.input_ids) - 1 : -1]
    chosen = logits[range(len(logits)), result.tokens]
    assert (logits.max(dim=1).values - chosen).max() < 0.3, "a token came from the new weights"


@every
def test_closing_one_stream_harms_no_other(engine):
    async def scenario():
        others = asyncio.create_task(engine.generates_right())
        async with engine.stream(engine.request(1, id="1", max_new_tokens=400, stop_tokens=())) as chunks:
            await anext(chunks)
        await others

    engine.run(scenario())
    assert engine.shell._notices == {}


@every
def test_a_damaged_file_never_reaches_it(engine):
    _, update = engine.draw()
    with open(update.path, "r+b") as file:
        file.truncate(20_000)
    assert engine.run(engine.host.load(update)).kind == "checkpoint"
    server = engine.endpoint.process
    engine.run(engine.ready())
    assert engine.endpoint.process == server
    engine.run(engine.generates_right())


@every
def test_it_rests_and_comes_back(engine):
    for _ in range(2):
        engine.run(engine.host.rest())
    assert engine.run(engine.host.start(engine.config)) == (engine.endpoint, None)
    engine.run(engine.ready())
    engine.run(engine.generates_right())


@every
def test_it_is_private(engine):
    listening = [c.laddr.ip for p in engine.tree() for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in listening)
    assert engine.run(engine.refusal(engine.request(), secret="a-guess")) == 401
    for route in ("/update_weights", "/update_weights_from_disk", "/pause_generation", "/collective_rpc", "/pause"):
        assert httpx.post(engine.endpoint.url + route, json={}, trust_env=False).status_code == 401
    seen = [" ".join(process.cmdline()) for process in engine.tree()] + [
        engine.context.layout.log("engine").read_text()
    ]
    assert not any(engine.context.secret in text for text in seen)


@on("sglang", "sglang-0.5")
def test_a_broadcast_is_formed_again_after_its_sender_dies_part_way(engine):
    async def sync():
        engine.model, engine.update = engine.draw()
        assert await engine.host.open(engine.update.weights)
        if fault := await broadcaster.send(engine.update.path, [engine.endpoint]):
            return fault
        assert await engine.host.load(structs.replace(engine.update, path=None)) is None
        await engine.generates_right()

    async def scenario():
        for _ in range(2):
            assert await sync() is None
        (sender,) = engine.shell.children.values()
        real = sender.call

        async def dying(method, *args):
            if method == "send":  # By now the engine waits for the tensors.
                processes.send(sender.process, signal.SIGSTOP)
                asyncio.get_running_loop().call_later(1, processes.send, sender.process, signal.SIGKILL)
            return await real(method, *args)

        sender.call = dying
        assert (await sync()).kind == "connection"
        assert await sync() is None

    broadcaster, server = Broadcaster(engine.shell), engine.endpoint.process
    engine.run(scenario())
    assert server.is_alive()


@every
def test_it_is_not_admitted_after_a_partial_update(engine):
    """Its other tensors are those that it already holds, as after a very small step."""
    engine._seeds = itertools.count(next(engine._seeds) - 1)
    _, update = engine.draw(without="model.layers.1.self_attn.k_proj.weight")
    with contextlib.suppress(FaultError):
        assert engine.run(engine.host.load(update)) is not None
    assert engine.run(engine.host.start(engine.config))[1] is None
