"""Binning, growing and predicting in one process, from the same float32 arrays on the GPU."""

import statistics
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from benchmarks.peaks import peak_of_async_pool, peak_of_cupy
from benchmarks.shapes import PLAIN, REPEATS, ROUNDS, SHAPES, WIDE, Shape, loss_of, make_rows, now
from benchmarks.speed.floor import bandwidth, bytes_a_tree
from benchmarks.speed.reporting import apart, beside, failed, is_as_good, print_header, print_row
from benchmarks.speed.systems import SYSTEMS, Trained

# Minimum speedups against each peer on the plain shapes: the geometric mean, and the worst shape.
MIN_PLAIN = {"xgboost": (10, 4), "falcata": (3, 1.3)}
MIN_WIDE = 1.3  # Against Falcata.
MIN_OTHER, MIN_BY_SHAPE = 3, {"classes": 4, "lossguide": 4, "sampled": 4, "flights": 4}
MIN_BINNING = MIN_PREDICTING = 2
PEAKS = {"xgboost": peak_of_async_pool, "gpuboost": peak_of_cupy}


@dataclass(frozen=True)
class Result:
    """One system's measurements on one shape."""

    binning_ms: float
    round_ms: float
    loss: float
    peak_mb: float
    predicting_ms: float
    floor_ms: float


Results = dict[str, Result]  # By shape.


def compare(shapes: list[str]) -> list[str]:
    """Print the tables, and return the targets that were missed."""
    plain = [name for name in shapes if name in PLAIN]
    ours, xgboost = (apart(measure_all, system, shapes) for system in ("gpuboost", "xgboost"))
    missed = _rounds(ours, xgboost) + _around_rounds(ours, xgboost) + _means(ours, xgboost, "xgboost")
    if plain:
        _print_floors({name: ours[name] for name in plain})
    if plain and find_spec("bonsai"):
        _print_beside("bonsai-gbt", ours, apart(measure_all, "bonsai", plain))
    if not (compared := [name for name in shapes if name in PLAIN | WIDE]):
        return missed
    if not find_spec("falcata"):
        return [*missed, "falcata: not installed"]
    falcata = apart(measure_all, "falcata", compared)
    return missed + _beside_falcata(ours, falcata) + _means(ours, falcata, "falcata")


def measure_all(system: str, shapes: list[str]) -> Results:
    results = {}
    for name in shapes:
        results[name] = measure(system, SHAPES[name])
        print(f"{system} on {name}: {results[name]}", file=sys.stderr, flush=True)
    return results


def measure(system: str, shape: Shape) -> Result:
    import cupy

    values, label = make_rows(shape)
    cupy.get_default_memory_pool().free_all_blocks()
    rows, held_out = values[: shape.rows], values[shape.rows :]

    def train(rounds: int) -> Trained:
        return SYSTEMS[system](rows, label[: shape.rows], shape.all_params, rounds)

    train(2)  # Loads the kernels.
    peak = PEAKS[system](lambda: train(2).round_seconds)[0] if system in PEAKS else 0
    runs = [train(ROUNDS) for _ in range(REPEATS)]
    has_floor = system == "gpuboost" and shape in PLAIN.values()
    return Result(
        binning_ms=statistics.median(run.binning_seconds for run in runs) * 1e3,
        round_ms=statistics.median(run.round_seconds for run in runs) * 1e3,
        loss=loss_of(runs[-1].margins(held_out), label[shape.rows :], shape.objective),
        peak_mb=peak / 1e6,
        predicting_ms=0 if system in ("falcata", "bonsai") else _predicting_seconds(runs[-1], rows) * 1e3,
        floor_ms=bytes_a_tree(runs[-1].model, held_out, shape) / bandwidth() * 1e3 if has_floor else 0,
    )


def _predicting_seconds(trained: Trained, rows: Any) -> float:
    times = []
    for _ in range(REPEATS):
        start = now()
        trained.margins(rows)
        times.append(now() - start)
    return statistics.median(times)


def _rounds(ours: Results, theirs: Results) -> list[str]:
    header = "Round, ms: XGBoost", "gpuboost", "Times as fast", "Held-out loss: XGBoost", "gpuboost"
    print_header("Shape", "Rows x features", *header)
    missed = []
    for name, own in ours.items():
        other, size = theirs[name], f"{SHAPES[name].rows:,} x {SHAPES[name].features:,}"
        print_row(name, size, *beside(other.round_ms, own.round_ms), f"{other.loss:.4f}", f"{own.loss:.4f}")
        is_fast = name in PLAIN or other.round_ms / own.round_ms >= MIN_BY_SHAPE.get(name, MIN_OTHER)
        missed += failed(name, {"round time": is_fast, "loss": is_as_good(own.loss, other.loss)})
    return missed


def _around_rounds(ours: Results, theirs: Results) -> list[str]:
    pair = "gpuboost", "Times as fast"
    print_header(
        "Shape",
        "Binning, ms: XGBoost",
        *pair,
        "Predicting, ms: XGBoost",
        *pair,
        "Peak, MB: XGBoost",
        "gpuboost",
    )
    missed = []
    for name, own in ours.items():
        other = theirs[name]
        print_row(
            name,
            *beside(other.binning_ms, own.binning_ms),
            *beside(other.predicting_ms, own.predicting_ms),
            f"{other.peak_mb:,.0f}",
            f"{own.peak_mb:,.0f}",
        )
        checks = {
            "binning": name not in PLAIN or other.binning_ms / own.binning_ms >= MIN_BINNING,
            "predicting": name not in PLAIN or other.predicting_ms / own.predicting_ms >= MIN_PREDICTING,
        }
        missed += failed(name, checks)
    return missed


def _print_floors(ours: Results) -> None:
    print_header("Shape", "Floor, ms", "Times the floor")
    for name, own in ours.items():
        print_row(name, f"{own.floor_ms:.3f}", f"{own.round_ms / own.floor_ms:.1f}")


def _print_beside(peer: str, ours: Results, theirs: Results) -> None:
    print_header(
        "Shape", f"Tree, ms: {peer}", "gpuboost", "Times as fast", f"Held-out loss: {peer}", "gpuboost"
    )
    for name, other in theirs.items():
        own = ours[name]
        print_row(name, *beside(other.round_ms, own.round_ms), f"{other.loss:.4f}", f"{own.loss:.4f}")


def _beside_falcata(ours: Results, theirs: Results) -> list[str]:
    _print_beside("Falcata", ours, theirs)
    missed = []
    for name, other in theirs.items():
        own = ours[name]
        is_fast = name not in WIDE or other.round_ms / own.round_ms >= MIN_WIDE
        missed += failed(
            "falcata", {f"time on {name}": is_fast, f"loss on {name}": is_as_good(own.loss, other.loss)}
        )
    return missed


def _means(ours: Results, theirs: Results, peer: str) -> list[str]:
    if not set(PLAIN) <= set(ours):
        return []
    speedups = [theirs[name].round_ms / ours[name].round_ms for name in PLAIN]
    mean, (min_mean, min_worst) = statistics.geometric_mean(speedups), MIN_PLAIN[peer]
    print(f"\nGeometric mean of the five plain shapes: {mean:.2f} times as fast as {peer}.")
    return failed(peer, {"geometric mean": mean >= min_mean, "worst shape": min(speedups) >= min_worst})
