import pytest
from peers import COMMAND


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Every peer stays on loopback, and away from the user's own home and daemon."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSWAP_BIN", COMMAND)
        patch.setenv("TENSORSWAP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("TENSORSWAP_LISTEN", "127.0.0.1:0")
        patch.setenv("TENSORSWAP_LANE_PORT", "0")
        patch.delenv("TENSORSWAP_SOCKET", raising=False)
        yield
