from patching_cases import check_patching

from tensorswap.torch import _update_patch


def test_only_tensors_that_still_hold_the_last_version_are_patched(tmp_path, monkeypatch):
    monkeypatch.setattr(_update_patch, "PATCHED_DEVICES", {"cpu"})
    check_patching("cpu", tmp_path)
