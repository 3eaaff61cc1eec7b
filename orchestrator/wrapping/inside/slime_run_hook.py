"""Ray calls `hook` in the job's driver, as it connects."""

import contextlib
import json
import os
import pkgutil
import sys
from typing import Any

_SETUP, _SETUP_VARIABLE = "worker_process_setup_hook", "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


def hook(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    from ray._private import worker

    if theirs := os.environ.get("SLIME_RUN_THEIR_HOOK"):
        runtime_env = pkgutil.resolve_name(theirs)(runtime_env)
    if os.environ.get("SLIME_RUN_THEIR_UV", "").lower() in ("1", "true"):  # Ray would call this in place of any hook.
        with contextlib.suppress(ImportError):
            runtime_env = pkgutil.resolve_name("ray._private.runtime_env.uv_runtime_env_hook:hook")(runtime_env)
    result = dict(runtime_env or {})
    result["env_vars"] = {k: v for k, v in (result.get("env_vars") or {}).items() if k != _SETUP_VARIABLE}
    their_setup, wandb_id = result.get(_SETUP), os.environ.get("SLIME_RUN_WANDB")

    def setup() -> None:
        """It is sent to the workers by value, so their nodes need nothing installed."""
        import contextlib
        import pkgutil
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**20) if hard > 0 else 2**20), hard))
        with contextlib.suppress(ImportError):
            if wandb_id:  # A job with a run for each role, and no setting for their ids.
                import zlib

                wandb: Any = pkgutil.resolve_name("wandb")
                start = wandb.init

                def resume(*args: Any, **options: Any) -> Any:
                    own = f"{wandb_id}{zlib.crc32(str(options.get('name')).encode()):08x}"
                    return start(*args, **{"id": own, "resume": "allow"} | options)

                wandb.init = resume
        if their_setup:
            (pkgutil.resolve_name(their_setup) if isinstance(their_setup, str) else their_setup)()

    worker._post_init_hooks.append(_say_where)
    return result | {_SETUP: setup}


def _say_where() -> None:
    import ray

    place = {"address": ray.get_runtime_context().gcs_address, "python": sys.executable}
    try:
        with open(os.environ["SLIME_RUN_RAY_FILE"], "w") as file:
            json.dump(place, file)
    except OSError:
        pass
