"""The way into every slime-run process: the command, a helper process, a Ray actor.

`orchestrator`, `workers` and `health` are names that a user's own files may have too. Importing this
module binds them to the packages that lie beside it, whatever comes earlier on `sys.path`.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import threading
from typing import Any

_UNEMPLOYED_SECONDS = 300


def _pin(package: str) -> None:
    spec = importlib.machinery.PathFinder.find_spec(package, [os.path.dirname(os.path.abspath(__file__))])
    assert spec is not None and spec.loader is not None, f"{package} is missing from this installation"
    if getattr(sys.modules.get(package), "__file__", None) != spec.origin:
        sys.modules[package] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


for _package in ("health", "workers", "orchestrator"):
    _pin(_package)


class Actor:
    """The one class that Ray sees. It is defined here so that a Ray worker imports this module first."""

    def __init__(self) -> None:
        # One whose maker has gone before giving it a job would hold its GPU for ever.
        self._unemployed = threading.Timer(_UNEMPLOYED_SECONDS, os._exit, [0])
        self._unemployed.daemon = True
        self._unemployed.start()

    async def settle(self, role: str, index: int, log: str) -> Any:
        """Says who and where it is. Like `host`, it may be asked again."""
        if not hasattr(self, "_birth"):
            self._birth = importlib.import_module("orchestrator.actors").settle(role, index, log)
        return self._birth

    async def host(self, kind: str, context: Any, *args: Any) -> Any:
        """Makes this actor an instance of the class that `kind` names. Returns a fault if that fails."""
        self._unemployed.cancel()
        if not hasattr(self, "_hosted"):
            try:
                self._hosted = pkgutil.resolve_name(kind)(self._birth.process, context, self._birth.address, *args)
            except (Exception, SystemExit) as error:
                return importlib.import_module("health.diagnosis").of_exception(error, starting=True)
        return None

    async def perform(self, function: str, *args: Any) -> Any:
        return pkgutil.resolve_name(function)(*args)

    async def invoke(self, method: str, *args: Any) -> Any:
        return await getattr(self._hosted, method)(*args)


def helper(module: str, *args: str) -> None:
    """Runs one of the product's helper processes."""
    importlib.import_module(module).main(*args)


def main() -> None:
    sys.exit(importlib.import_module("orchestrator.cli").main(sys.argv[1:]))


if __name__ == "__main__":
    main()
