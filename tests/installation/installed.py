"""Run by `run.sh`, in an environment that has gpuboost and none of its extras."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import gpuboost as gb

INSTALL = Path(gb.__file__).parents[1]


def files_in(root: Path) -> set[Path]:
    files = (path for package in ("gpuboost", "scheduler_plugins") for path in (root / package).rglob("*"))
    return {path.relative_to(root) for path in files if path.is_file() and "__pycache__" not in path.parts}


def command(*words: str) -> None:
    subprocess.run([Path(sys.executable).with_name("gpuboost"), *words], check=True)


def train() -> gb.Model:
    values = np.random.default_rng(0).normal(size=(2000, 4)).astype(np.float32)
    label = values[:, 0] > values[:, 1]
    alone = gb.train(None, (values, label), params={"device": "cpu"}, num_boost_round=10)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        together = gb.train(client, (values, label), n_workers=2, num_boost_round=10)
        command("doctor", "--scheduler", cluster.scheduler_address)
    assert (together.fingerprint, len(together.report.workers)) == (alone.fingerprint, 2)
    together.save("model.json")
    assert np.mean(gb.load("model.json").predict(values, output="class") == label) > 0.95
    return together


def complaint_of(use: Callable[[], object]) -> str:
    try:
        use()
    except (ImportError, gb.GPUBoostError) as error:
        return str(error)
    raise AssertionError("It works without its extra.")


def main(checkout: Path) -> None:
    assert INSTALL.is_relative_to(sys.prefix), INSTALL
    assert not (unlike := files_in(INSTALL) ^ files_in(checkout)), unlike
    assert {Path("gpuboost/py.typed"), Path("scheduler_plugins/py.typed")} <= files_in(INSTALL)
    model = train()
    assert "pip install scikit-learn" in complaint_of(lambda: gb.BoostingClassifier)
    assert 'pip install ".[plot]"' in complaint_of(model.plot_importance)
    assert 'pip install ".[cuda13]"' in complaint_of(lambda: gb.train(None, ([[0], [1]], [0, 1]), n_gpus=1))
    print(f"gpuboost {gb.__version__} in {INSTALL} trains, alone and on two workers.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
