import pytest


@pytest.fixture
def without_c_kernels(monkeypatch):
    """Compute with torch's operators alone, as on a machine that has no C compiler."""
    monkeypatch.setattr("sapwood.engine.cpu.native.library", lambda: None)
