"""Patching live tensors on a CUDA device."""

import test_cuda
from patching_cases import check_patching


class TestPatching(test_cuda.OnCuda):
    def test_only_tensors_that_still_hold_the_last_version_are_patched(self):
        check_patching("cuda", self.folder / "followed")
