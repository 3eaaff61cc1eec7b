"""Making a config's paths absolute."""

import glob
import os
from pathlib import Path
from typing import Any

from health.faults import Refusal
from workers import plugins
from workers.data.config import split_slice
from workers.models.source import is_hub_name
from workers.rollout.config import BUILT_IN_FILTERS

PLUGIN_KEYS = ("reward.path", "rollout.custom_generate_function", "rollout.dynamic_sampling_filter")


def anchor(settings: dict[str, Any], folders: list[Path]) -> dict[str, Any]:
    """A relative path is looked for in each of `folders`, and otherwise belongs to the first."""

    def find(name: str) -> str:
        choices = [os.path.join(folder, os.path.expanduser(name)) for folder in folders]
        return next(filter(os.path.exists, choices), choices[0])

    def absolute(name: str) -> str:
        return os.path.realpath(find(name))

    def unresolved(path: str) -> str:
        """A link's own name matters: it has the file's format, or is a virtual environment's."""
        return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))

    def data(paths: Any) -> Any:
        if not isinstance(paths, str):
            return list(map(data, paths))
        name, rows = split_slice(_sound(paths))
        patterns = [os.path.join(glob.escape(str(folder)), os.path.expanduser(name)) for folder in folders]
        matching = None if os.path.exists(find(name)) else next(filter(glob.glob, patterns), None)
        return (matching or unresolved(find(name))) + rows

    def plugin(key: str, path: str) -> str:
        try:
            source, name = plugins.split(_sound(path))
        except ValueError as error:
            raise Refusal(f"In the config, {key}: {error}.") from error
        if source.endswith(".py"):
            return f"{absolute(source)}:{name}"
        settings.setdefault("reward.python_path", list(dict.fromkeys(map(str, [*folders, Path.cwd()]))))
        return path

    def evaluation(own: Any) -> Any:
        if not isinstance(own, dict):
            return data(own)
        named = [key for key in ("reward_path", "custom_generate_function") if own.get(key)]
        return own | {"path": data(own["path"])} | {key: plugin("eval.sets", own[key]) for key in named}

    for value in settings.values():
        _sound(value if isinstance(value, str) else "")
    for key in ("model", "trainer.ref_model"):
        if (model := settings.get(key)) and (not is_hub_name(model) or os.path.isdir(absolute(model))):
            settings[key] = absolute(model)
    if python := settings.get("engine.python"):
        settings["engine.python"] = os.path.join(absolute(os.path.dirname(python)), os.path.basename(python))
    if "data.path" in settings:
        settings["data.path"] = data(settings["data.path"])
    if settings.get("export.path"):
        settings["export.path"] = absolute(settings["export.path"])
    if "reward.python_path" in settings:
        settings["reward.python_path"] = [absolute(_sound(folder)) for folder in settings["reward.python_path"]]
    for key in PLUGIN_KEYS:
        if settings.get(key) and settings[key] not in BUILT_IN_FILTERS:
            settings[key] = plugin(key, settings[key])
    if "eval.sets" in settings:
        settings["eval.sets"] = {name: evaluation(own) for name, own in settings["eval.sets"].items()}
    return settings


def _sound(text: str) -> str:
    if "\0" in text:
        raise Refusal("A setting holds a NUL character.")
    return text
