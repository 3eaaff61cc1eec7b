"""The CPU time of a rollout actor's requests, with 2,048 in flight, against a server that only streams."""

import asyncio
import multiprocessing
import socket
import time
from types import SimpleNamespace

from aiohttp import web

from benchmarks.timing import spread
from health import processes
from health.config import HealthConfig
from health.limits import raise_descriptor_limit
from workers.engines.messages import Endpoint, Request
from workers.engines.router import Router

IN_FLIGHT = 2048


def serve(listener):
    everyone = asyncio.Barrier(IN_FLIGHT)

    async def generate(request):
        count = (await request.json())["max_new_tokens"]
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(count - 1):
            await everyone.wait()
            await response.write(b'{"tokens":[5],"log_probs":[-0.5]}\n')
        await everyone.wait()
        await response.write_eof(b'{"tokens":[5],"log_probs":[-0.5],"finish":"length"}\n')
        return response

    (app := web.Application()).router.add_post("/generate", generate)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=socket.SOMAXCONN)


async def ask(url):
    context = SimpleNamespace(health=HealthConfig(), secret="s", deterministic=True)
    router = Router(SimpleNamespace(context=context, progress=0, totals={}), IN_FLIGHT)
    await router.route([Endpoint(processes.identify("engine"), url, IN_FLIGHT)], 1, 0)
    for tokens in (1, 16, 64):
        times = []
        for _ in range(5):
            began = time.process_time()
            requests = (Request(str(n), "", list(range(100)), tokens, 1.0, n) for n in range(IN_FLIGHT))
            results = await asyncio.gather(*(router.generate(request, 0) for request in requests))
            times.append(1000 * (time.process_time() - began) / IN_FLIGHT)
            assert all(len(result.tokens) == tokens for result in results)
        print(f"{tokens} tokens, each sent by itself: {spread(times, ' CPU-ms')} a request")
    await router.route([], 1, 0)


if __name__ == "__main__":
    raise_descriptor_limit()
    processes.collect_less_often()
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        multiprocessing.get_context("fork").Process(target=serve, args=[listener], daemon=True).start()
        asyncio.run(ask(f"http://127.0.0.1:{listener.getsockname()[1]}"))
