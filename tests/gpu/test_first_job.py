"""A usual job compiles only gpuboost's own GPU kernels, since those of CuPy and numba take far longer."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

# The checkpoint makes it take checksums, as every job on a cluster does.
PROGRAM = """
import sys
import numpy as np
import pandas as pd
import gpuboost as gb

values = np.random.default_rng(0).normal(size=(285_000, 30)).astype(np.float32)
frame = pd.DataFrame(values).add_prefix("f").assign(label=np.float32(values[:, 0] > 1))
params = {"device": "cuda", "objective": "binary:logistic"}
gb.train(None, frame, label="label", params=params, num_boost_round=5, checkpoint=sys.argv[1], progress=False)
print("numba" in sys.modules)
"""


def test_a_job_on_a_frame_needs_neither_numba_nor_a_kernel_of_cupy(tmp_path):
    env = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path / "cupy")}
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "checkpoint")]
    assert subprocess.check_output(command, env=env, text=True).split() == ["False"]
    assert not list(tmp_path.rglob("*.cubin"))
