"""The way into every slime-run process: the command, a helper process, a Ray actor.

`orchestrator`, `workers` and `health` are names that a user's own files may have too. Importing this
module binds them to the packages that lie beside it, whatever comes earlier on `sys.path`.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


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

    async def host(self, kind: type, *args: Any) -> Any:
        """Makes this actor a `kind`, once, and says who it is."""
        if not hasattr(self, "_hosted"):
            self._hosted = kind(*args)
        return self._hosted.identity

    async def invoke(self, method: str, *args: Any) -> Any:
        return await getattr(self._hosted, method)(*args)


def helper(module: str, *args: str) -> None:
    """Runs one of the product's helper processes."""
    importlib.import_module(module).main(*args)


def main() -> None:
    sys.exit(importlib.import_module("orchestrator.cli").main(sys.argv[1:]))


if __name__ == "__main__":
    main()
