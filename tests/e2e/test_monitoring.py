"""What an operator sees: a real Prometheus, TensorBoard, W&B, the webhook, the report and the terminal."""

import html.parser
import http.server
import json
import os
import pty
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.support.runs import ROLLOUTS, until
from tests.support.serving import serving

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".engines/prometheus/usr/bin"
NASTY = "<script>alert(1)</script> [red]x[/] \x1b]0;title\x07"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def promtool(*arguments, **options):
    done = subprocess.run([BIN / "promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def prometheus(job):
    """Runs on the files that the command gives, and scrapes the port that it yields."""
    assert job.command("monitoring", folder := job.home / "monitoring").returncode == 0
    target, own, config = free_port(), free_port(), folder / "prometheus.yml"
    config.write_text(config.read_text().replace("15s", "500ms").replace("9400", str(target)))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{own}"]
    with (folder / "log").open("wb") as log, subprocess.Popen([BIN / "prometheus", *flags], stderr=log) as server:

        def query(expression):
            for name, value in {"$instance": f"127.0.0.1:{target}", "$__rate_interval": "5m"}.items():
                expression = expression.replace(name, value)
            answer = httpx.get(f"http://127.0.0.1:{own}/api/v1/query", params={"query": expression}, trust_env=False)
            return [float(series["value"][1]) for series in answer.raise_for_status().json()["data"]["result"]]

        try:
            until(lambda: b"Server is ready" in (folder / "log").read_bytes())
            yield target, query
        finally:
            server.kill()


@pytest.fixture
def hook(job):
    """It fails the first time."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(bodies) == 1 else 200)
            self.end_headers()

    with serving(Handler) as url:
        job.env |= {"SLIME_RUN_WEBHOOK": f"{url}/T0KEN", "NO_PROXY": "127.0.0.1"}
        yield bodies


class Page(html.parser.HTMLParser):
    def __init__(self, job):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(job.command("report", job.layout.root).stdout.strip()).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith("#") for name, value in attributes if name in ("href", "src"))

    def handle_data(self, data):
        self.text += data


def on_a_terminal(job, *arguments):
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-m", "slime_run", *arguments], b""
    with subprocess.Popen(command, stdout=theirs, env=job.env | {"TERM": "xterm", "COLUMNS": "200"}):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(2**16)
    return shown.decode()


@pytest.mark.slow
def test_each_alert_fires_and_keeps_quiet():
    promtool("check", "config", ROOT / "configs/monitoring/prometheus.yml")
    promtool("test", "rules", tests := ROOT / "tests/data/alerts.yml")
    for name in re.findall(r"alert: (\w+)", (ROOT / "configs/monitoring/alerts.yml").read_text()):
        assert f"- alertname: {name}\n" in tests.read_text() and f"{{alertname: {name}," in tests.read_text()


@pytest.mark.slow
def test_a_run_is_seen_through_faults_a_failure_and_a_resume(job, undisturbed, prometheus, hook):
    port, query = prometheus
    job.env |= {"WANDB_MODE": "offline", "WANDB_CONFIG_DIR": str(job.home), "WANDB_CACHE_DIR": str(job.home)}
    trackers = "metrics.tensorboard=true", "metrics.wandb_project=test"
    job.hold(2).launch(f"metrics.port={port}", "health.frozen_timeout=3", "reward.max_set_aside=0", *trackers).reach(2)
    until(lambda: query("slime_run_rollouts_trained") == [2])
    for how, role, rollout_id in (("freeze", "trainer", 3), ("kill", "supervisor", 4), ("kill", "rollout", 5)):
        job.recovery(job.strike(how, role))
        view = job.reach(rollout_id)
    promtool("check", "metrics", input=httpx.get(view.metrics_url, trust_env=False).text)
    until(lambda: query("slime_run_fault_recovery_seconds_count") == [3] and query("slime_run_engine_errors_total"))
    for panel in json.loads((ROOT / "configs/monitoring/grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            until(lambda target=target: any(value == value for value in query(target["expr"])), 20)
    assert query("slime_run_fault_detection_seconds_sum")[0] >= 3 and query("sum(slime_run_restarts_total)") == [3]
    assert query("changes(up[10m])")[0] <= 1  # It came up, and stayed up.

    job.script("twist", f"raise ValueError({NASTY!r})").release().finish(3)
    until(lambda: query('ALERTS{alertname="SlimeRunFailed",alertstate="firing"}'))
    assert (hook[-1]["state"], hook[-1]["diagnosis"]["kind"], "<" in hook[-1]["text"]) == ("failed", "sample", False)
    page, screen = Page(job), on_a_terminal(job, "status", job.layout.root, "--watch")
    assert "script" not in page.tags and "<script>alert(1)</script>" in page.text and "Thread " in page.text
    assert "[red]x[/]" in screen and "\x1b]0;" not in screen and "goodput" in screen
    assert "failed  5 of 8" in job.command("status", job.layout.root, "--watch").stdout

    (job.control / "twist.py").unlink()
    job.resume().finish_as(undisturbed())
    assert query('last_over_time(slime_run_state{state="finished"}[1m])') == [1] and hook[-1]["state"] == "finished"
    for counter in ("faults", "restarts", "generated_tokens", "activity_seconds", "lost_seconds", "groups"):
        assert query(f"sum(resets(slime_run_{counter}_total[10m]))") == [0]
    assert query("last_over_time(slime_run_groups_total[1m])") == [4 * ROLLOUTS]

    (file,) = (job.layout.root / "tensorboard").iterdir()
    events = [event for event in LegacyEventFileLoader(str(file)).Load() if event.summary.value]
    assert [event.step for event in events] == list(range(ROLLOUTS))
    logged = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert logged["rollout/raw_reward"] == pytest.approx(job.rows[-1]["rollout/raw_reward"])
    files = sorted((job.layout.root / "wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    steps = [re.findall(rb"_step\x82\x01.(\d+)", file.read_bytes()) for file in files]  # In its protobuf records.
    assert [list(map(int, own)) for own in steps] == [[0, 1, 2, 3, 4], [5, 6, 7]]
    assert not any(b"T0KEN" in path.read_bytes() for path in job.layout.root.rglob("*") if path.is_file())


@pytest.mark.extended
def test_a_tracker_that_raises_and_a_webhook_that_is_down_end_no_run(job, undisturbed):
    (job.home / "broken").mkdir()
    (job.home / "broken/wandb.py").write_text("raise RuntimeError('no network')")
    job.env["PYTHONPATH"] += f":{job.home}/broken"
    job.env |= {"SLIME_RUN_WEBHOOK": f"http://127.0.0.1:{free_port()}/T0KEN", "NO_PROXY": "127.0.0.1"}
    job.launch("metrics.wandb_project=test").finish_as(undisturbed())
    assert "wandb failed" in job.output and "webhook failed" in job.output and "T0KEN" not in job.output
