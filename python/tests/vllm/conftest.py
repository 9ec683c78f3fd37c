import sys
from pathlib import Path

import pytest
from engines import settings

sys.path.append(str(Path(__file__).parents[1]))


@pytest.fixture(scope="session", autouse=True)
def vllm_environment(environment, tmp_path_factory):
    """Engines find this checkout's plugin, and stay on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings(tmp_path_factory.mktemp("plugin")).items():
            patch.setenv(name, value)
        yield
