"""The embedded engine, against transformers' own forward pass."""

import asyncio
import random
import threading

import httpx
import msgspec
import pytest
import torch
import transformers
from safetensors.torch import save_file

from health.config import HealthConfig
from tests.support.families import OPTIONS, tiny_config
from workers.context import Context
from workers.engines.client import EngineError
from workers.engines.config import EngineConfig
from workers.engines.embedded import decoders
from workers.engines.embedded.client import EmbeddedClient
from workers.engines.embedded.sampling import sample
from workers.engines.embedded.scheduler import Scheduler, Sequence
from workers.engines.embedded.server import Server
from workers.engines.messages import Chunk, Request, Update
from workers.models import attention, weights
from workers.models.source import ModelFacts, find_model

FAMILIES = sorted(attention.PLAIN_FAMILIES | OPTIONS.keys())


def publish(config, seed, folder):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tensors = weights.tensors_of(model)
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path := folder / f"{seed}.bin")
    return model, Update(str(path), digest := weights.digest(tensors), digest)


def requests(update, count, seed):
    dice = random.Random(seed)
    prompts = [dice.choices(range(50), k=dice.randint(1, 12)) for _ in range(5)]
    return [
        Request(str(n), update.weights, dice.choice(prompts), dice.randint(1, 12), 0.7, dice.randrange(70), (1, 2))
        for n in range(count)
    ]


def generate(scheduler, batch, stagger=3):
    results = [Chunk() for _ in batch]
    for number, (request, result) in enumerate(zip(batch, results, strict=True)):
        scheduler.submit(Sequence(request, result.extend))
        if number % stagger == 0:
            scheduler.step()
    while not all(result.finish for result in results):
        scheduler.step()
    return results


def new_scheduler(config, most=64):
    decoder = decoders.make_decoder(config.__class__.from_dict(config.to_dict()), "cpu")
    return Scheduler(decoder, most, lambda chunks: [sequence.deliver(chunk) for sequence, chunk in chunks])


def load(scheduler, update):
    done = scheduler.update(update)
    scheduler.step()
    done.result()


@torch.no_grad()
def assert_matches(model, request, result):
    logits = model(torch.tensor([request.input_ids + result.tokens]), use_cache=False).logits[0]
    expected = (logits[len(request.input_ids) - 1 : -1] / request.temperature).log_softmax(dim=1)
    torch.testing.assert_close(
        torch.tensor(result.log_probs), expected[range(len(result.tokens)), result.tokens], atol=2e-4, rtol=0
    )
    assert result.finish == ("stop" if result.tokens[-1] in request.stop_tokens else "length")
    assert result.finish == "stop" or len(result.tokens) == request.max_new_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_match_transformers_before_and_after_an_update(family, tmp_path):
    config = tiny_config(family)
    scheduler = new_scheduler(config)
    assert isinstance(scheduler._decoder, decoders.TiledDecoder) == (family in attention.PLAIN_FAMILIES)
    for seed in (1, 2):
        model, update = publish(config, seed, tmp_path)
        load(scheduler, update)
        batch = requests(update, 8, seed=0)  # The same prompts, so a stale prefix cache would show.
        for request, result in zip(batch, generate(scheduler, batch), strict=True):
            assert_matches(model, request, result)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_a_sample_is_bit_identical_whatever_is_batched_with_it(family, threads, tmp_path):
    config = tiny_config(family, hidden_size=144, intermediate_size=1111)
    _, update = publish(config, 1, tmp_path)
    batch, outcomes = requests(update, 16 if family == "qwen3_moe" else 48, seed=3), []
    torch.set_num_threads(threads)
    try:
        for most, stagger, order in ((1, 1, 1), (64, 100, 1), (7, 2, -1)):
            load(scheduler := new_scheduler(config, most), update)
            outcomes.append(generate(scheduler, batch[::order], stagger)[::order])
    finally:
        torch.set_num_threads(1)
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert len({tuple(result.tokens) for result in outcomes[0]}) > len(batch) // 2


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_sequences_cross_blocks_change_tiles_and_outgrow_them_with_the_same_bits(family, tmp_path):
    model, update = publish(config := tiny_config(family, max_position_embeddings=600), 1, tmp_path)
    shapes = [(3, 5), (60, 9), (375, 20), (128, 4), (380, 150), (64, 12), (400, 5), (383, 3), (1, 70)]
    batch = [
        Request(str(n), update.weights, random.Random(n).choices(range(50), k=prompt), more, 1.0, 32 * n + n % 2)
        for n, (prompt, more) in enumerate(shapes)
    ]
    outcomes = []
    for most, order in ((1, 1), (64, 1), (4, -1)):
        load(scheduler := new_scheduler(config, most), update)
        outcomes.append(generate(scheduler, batch[::order])[::order])
    assert outcomes[0] == outcomes[1] == outcomes[2]
    for request, result in zip(batch, outcomes[0], strict=True):
        assert_matches(model, request, result)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_are_drawn_in_proportion(varied):
    logits, draws = torch.tensor([0.0, 1.0, -float("inf"), 2.0]), 4000
    pairs = [(n, 7) if varied == "seed" else (7, n) for n in range(draws)]
    tokens = [sample(logits, Request("", "", [1], 1, 2.0, seed), position)[0] for seed, position in pairs]
    shares = torch.bincount(torch.tensor(tokens), minlength=4) / draws
    torch.testing.assert_close(shares, (logits / 2).softmax(dim=0), atol=0.025, rtol=0)
    assert shares[2] == 0


def test_the_server(assets, tmp_path):
    source = find_model(str(assets / "model"))
    context = Context(
        str(tmp_path), "test", "secret", source, ModelFacts(512, (), 0), 0, True, "cpu", HealthConfig(), {}
    )
    server = Server(context, EngineConfig())
    url, _ = server.listen("127.0.0.1")
    (model, first), (_, second) = (publish(weights.read_config(source.name), seed, tmp_path) for seed in (1, 2))
    request = Request("a", first.weights, [5, 6], 500, 1.0, 0, eager=True)

    async def refusal(work):
        with pytest.raises(EngineError) as error:
            await work
        return error.value.status

    async def collect(client, request, meanwhile=None):
        result = Chunk()
        async for chunk in client.generate(request):
            result.extend(chunk)
            if meanwhile:
                await meanwhile()
                meanwhile = None
        return result

    async def scenario():
        client, replace = EmbeddedClient(url, "secret"), msgspec.structs.replace
        assert await refusal(collect(client, request)) == 409
        await client.update_weights(first)
        short = replace(request, max_new_tokens=9)
        assert_matches(model, short, await collect(client, short))
        assert await refusal(collect(client, replace(request, max_new_tokens=511))) == 400
        assert await refusal(collect(client, replace(request, input_ids=[999]))) == 400
        assert await refusal(collect(client, replace(request, input_ids=[]))) == 400
        assert await refusal((stranger := EmbeddedClient(url, "guess")).health()) == 401

        # The scheduler takes one step for each permit, so a request is surely under way when it is aborted.
        permits, step = threading.Semaphore(0), server._scheduler.step
        server._scheduler.step = lambda: permits.acquire() and step()

        async def abort():
            reply = httpx.post(
                f"{url}/abort", json={"id": "a"}, headers={"Authorization": "Bearer secret"}, trust_env=False
            )
            assert reply.json() == {"aborted": 1}
            permits.release(2)

        permits.release()
        with pytest.raises(EngineError, match="cut short"):
            await collect(client, request, abort)

        async def update():
            updating = asyncio.create_task(client.update_weights(second))
            # A step that has its permit already may take the update at once.
            while not updating.done() and (await client.health()).pending < 2:
                await asyncio.sleep(0.01)
            permits.release(100)
            await updating

        permits.release()
        with pytest.raises(EngineError, match="cut short"):
            await collect(client, request, update)
        assert (await client.health()).weights == second.weights

        assert await refusal(client.update_weights(replace(second, path=first.path))) == 422
        assert (await client.health()).weights is None
        await asyncio.gather(client.close(), stranger.close())

    asyncio.run(scenario())
