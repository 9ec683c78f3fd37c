import json
import subprocess
import sys

from engines import HERE, WAIT_SECONDS


def test_each_kind_of_model_is_updated_to_a_fresh_load_and_back(tmp_path):
    subprocess.run([sys.executable, HERE / "architectures.py", tmp_path], check=True, timeout=WAIT_SECONDS)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results and results == {kind: {} for kind in results}
