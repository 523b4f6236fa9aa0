import pytest

from tilewright.graph.engine import engine


@pytest.fixture
def traces(monkeypatch):
    """The modules that have been traced."""
    found, capture = [], engine.capture
    monkeypatch.setattr(engine, "capture", lambda module, *rest: found.append(module) or capture(module, *rest))
    return found
