"""The environment variables by which Ray is kept private, and kept from shipping anything to its workers."""

import os

JOB_CONFIG, HOOK = "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"
UV_RUN = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
"""Unless it is 0, a driver under `uv run` uploads its working folder to the cluster, and calls no hook."""


def for_a_driver() -> dict[str, str]:
    """On someone else's cluster. It keeps the runtime environment of a job that was submitted there."""
    return os.environ | {UV_RUN: "0"}


def without_runtime_env() -> dict[str, str]:
    return {name: value for name, value in for_a_driver().items() if name not in (JOB_CONFIG, HOOK)}


def private_environment(token: str) -> dict[str, str]:
    """For every process of the embedded Ray, and for its driver."""
    inherited = {k: v for k, v in without_runtime_env().items() if not k.startswith(("RAY_ADDRESS", "RAY_AUTH_"))}
    quiet = {"RAY_BACKEND_LOG_LEVEL": "error"}  # Its notes on each actor would pile up over a long run.
    return (
        quiet
        | inherited
        | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise 127.0.0.1 is rewritten to a routable address.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_USE_UVLOOP": "0",
        }
    )
