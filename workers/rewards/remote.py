"""A reward model behind HTTP, with the request and the reply of slime's remote_rm."""

import functools
import os
import ssl
import string
from typing import Any

import httpx

from workers.samples import Sample


def score(url: str, sample: Sample) -> Any:
    """The URL may have been given a key from the environment, so no error quotes it."""
    body = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    try:
        reply = _client().post(string.Template(url).substitute(os.environ), json=body)
    except KeyError as error:
        raise ValueError(f"reward.url names the variable {error}, which is not set. See forward_env") from None
    except httpx.TransportError as error:
        raise ConnectionError(f"reward.url does not answer: {type(error).__name__}: {error}") from None
    status = f"{reply.status_code} {httpx.codes.get_reason_phrase(reply.status_code)}"
    if not reply.is_success:
        raise RuntimeError(f"reward.url answered {status}")
    try:
        return reply.json()
    except ValueError:
        raise ValueError(f"reward.url answered {reply.text!r:.80}, which is not JSON") from None


@functools.cache
def _client() -> httpx.Client:
    """reward.timeout is the deadline. A proxy must not see the samples."""
    return httpx.Client(timeout=None, trust_env=False, verify=ssl.create_default_context(), follow_redirects=True)
