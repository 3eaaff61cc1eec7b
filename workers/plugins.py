"""Loading a user's function, and the `args` that it is called with."""

import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def split(path: str) -> tuple[str, str]:
    """`file.py:function`, `module:function` or `module.function`, as the source and the function's name."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or not name.isidentifier() or path.endswith(".py"):
        raise ValueError(f"{path!r} names no function. Write my_reward.py:score, or my.module.score")
    return source, name


def load(path: str, folders: Iterable[str]) -> Callable[..., Any]:
    source, name = split(path)
    sys.path[:0] = [*([str(Path(source).parent)] if source.endswith(".py") else []), *folders]
    function = getattr(_import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source), name)
    try:
        inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise TypeError(f"{name} must be a function of (args, sample): {error}") from None
    return function


def namespace(settings: Any) -> Any:
    if isinstance(settings, dict):
        return types.SimpleNamespace(**{key: namespace(value) for key, value in settings.items()})
    return settings


def _import_file(path: Path) -> types.ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_plugin"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
