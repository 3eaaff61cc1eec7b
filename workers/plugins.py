"""Loading a user's function, and the `args` that it is called with."""

import functools
import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from workers.models.source import Model

_IN_THIS_PROCESS: dict[Path, types.ModuleType] = {}


class Host(Struct, frozen=True):
    """What a process that runs plug-ins is told."""

    settings: dict[str, Any]
    """The config, by section."""
    flags: dict[str, Any]
    """The same under slime's names, and the user's own."""
    model: Model | None


class Args(types.SimpleNamespace):
    @functools.cached_property
    def tokenizer(self) -> Any:
        return importlib.import_module("workers.models.text").Tokenizer(self._model).inner


class Plugins:
    def __init__(self, host: Host) -> None:
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed()  # Or every process forked from the spare would draw the same numbers.
        self.args = Args(**host.flags | vars(_namespace(host.settings)), _model=host.model)
        self._folders: list[str] = list(host.settings["reward"]["python_path"])
        self._loaded: dict[str, Callable[..., Any]] = {}

    def load(self, path: str) -> Callable[..., Any]:
        if path not in self._loaded:
            source, name = split(path)
            sys.path[:0] = [*([str(Path(source).parent)] if source.endswith(".py") else []), *self._folders]
            module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
            self._loaded[path] = getattr(module, name)
        return self._loaded[path]

    def check(self, path: str, parameters: tuple[str, ...], awaits: bool) -> None:
        function, name = self.load(path), split(path)[1]
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError as error:
            raise TypeError(f"{name} must be a function of ({', '.join(parameters)}): {error}") from None
        if awaits and inspect.isfunction(function) and not _is_async(function):
            raise TypeError(f"{name} must be an `async def`")


def split(path: str) -> tuple[str, str]:
    """`file.py:function`, `module:function` or `module.function`, as the source and the function's name."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or not name.isidentifier() or path.endswith(".py"):
        raise ValueError(f"{path!r} names no function. Write my_file.py:function, or my.module.function")
    return source, name


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))


def _namespace(settings: Any) -> Any:
    if isinstance(settings, dict):
        return types.SimpleNamespace(**{key: _namespace(value) for key, value in settings.items()})
    return settings


def _import_file(path: Path) -> types.ModuleType:
    if path not in _IN_THIS_PROCESS:
        name = path.stem if path.stem not in sys.modules else f"{path.stem}_plugin"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _IN_THIS_PROCESS[path] = module
    return _IN_THIS_PROCESS[path]
