"""Models by name, from a hub of our own on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import types

import pytest

from tests.support.serving import serving

COMMIT, STALE = "a" * 40, "b" * 40
FIND = """
import sys
from workers.models.source import Refusal, find_model
try:
    print(find_model(sys.argv[1]).revision)
except Refusal as error:
    print(type(error).__name__, error)
"""


@pytest.fixture
def hub(assets):
    """Like a caching mirror, its API says that main is a commit of which it has nothing."""
    files = {path.name: path.read_bytes() for path in (assets / "model").iterdir()}
    tree = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
    pages = {f"/our/model/resolve/{at}/{name}": body for name, body in files.items() for at in ("main", COMMIT)}
    pages[f"/api/models/our/model/tree/{COMMIT}"] = json.dumps(tree).encode()
    pages["/api/models/our/model/revision/main"] = json.dumps({"id": "our/model", "sha": STALE}).encode()
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(path := self.path.partition("?")[0])
            body = pages.get(path, b"")
            self.send_response(200 if body else 404)
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with serving(Handler) as url:
        yield types.SimpleNamespace(url=url, asked=asked)


def find(name, hub, cache, **env):
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}
    return subprocess.check_output([sys.executable, "-c", FIND, name], env=os.environ | env, text=True).strip()


def test_a_model_comes_from_a_mirror_once(hub, tmp_path):
    assert find("our/model", hub, tmp_path) == COMMIT
    hub.asked.clear()
    assert (find("our/model", hub, tmp_path), hub.asked) == (COMMIT, [])


def test_a_model_that_is_not_there_is_told_from_a_hub_that_is_not(hub, tmp_path):
    assert find("our/other", hub, tmp_path).startswith("Refusal The model our/other")
    assert find("our/model", hub, tmp_path, HF_HUB_OFFLINE="1").startswith("HubUnreachable The model our/model")
