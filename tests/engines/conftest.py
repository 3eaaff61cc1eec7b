from pathlib import Path

import pytest

from tests.support import tiny

ENVIRONMENTS = Path(__file__).parents[2] / ".engines"


@pytest.fixture(scope="session")
def assets(made_once):
    """With heads of a size that vLLM has an attention kernel for."""

    def make(folder):
        tiny.make_model(folder / "model", head_dim=32)
        tiny.make_data(folder / "data.jsonl")

    return made_once("engine-assets", make)


def settings_for(engine):
    """`make engines` installs them."""
    if engine == "embedded":
        return {}
    return {"backend": engine.partition("-")[0], "python": str(ENVIRONMENTS / engine / "bin" / "python")}
