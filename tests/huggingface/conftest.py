import pytest


@pytest.fixture(autouse=True)
def offline_and_alone(monkeypatch):
    """No test reaches the hub, and none leaves Accelerate's global state to the next."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
