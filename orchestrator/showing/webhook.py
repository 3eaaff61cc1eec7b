"""Telling someone that a run has ended."""

import html
import os

import httpx
import tenacity

from health.text import redact
from health.view import RunView
from orchestrator.progress import say
from workers.layout import Layout

VARIABLE = "SLIME_RUN_WEBHOOK"
"""Such a URL is a secret, so it is no setting."""


def tell(layout: Layout, view: RunView, seconds: float) -> None:
    if not (url := os.environ.get(VARIABLE)):
        return
    text = f"slime-run: {layout.root} has {view.state} after {view.trained} of {view.num_rollout or '?'} rollouts."
    if fault := view.diagnosis:
        text += f" {fault.where}: {fault.kind}: {fault.cause}"
    body = {name: getattr(view, name) for name in ("state", "rollout_id", "num_rollout", "goodput", "exact")}
    body["diagnosis"] = fault and {name: getattr(fault, name) for name in ("kind", "role", "node", "cause", "advice")}
    body |= {"run_dir": str(layout.root), "text": html.escape(redact(text), quote=False)}  # Slack obeys <...>.
    try:
        for attempt in tenacity.Retrying(
            stop=tenacity.stop_before_delay(seconds / 2), wait=tenacity.wait_exponential(0.3), reraise=True
        ):
            with attempt:
                answer = httpx.post(url, json=body, timeout=seconds / 2)
                if answer.is_server_error or answer.status_code == 429:
                    answer.raise_for_status()
        problem = None if answer.is_success else f"it answered {answer.status_code}"
    except Exception as error:  # Its message would quote the URL.
        problem = type(error).__name__
    if problem:
        say(f"Warning: the webhook failed: {problem}.")
