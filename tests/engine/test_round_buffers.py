import numpy as np
import pytest

from gpuboost.engine.round_buffers import RoundLog, RoundQueue


@pytest.mark.parametrize("words", [1, 5000])  # The second takes several counters.
def test_a_captured_round_takes_and_keeps_each_batchs_values_in_order(words, device):
    current = device.zeros((words,), np.int64)
    queue, log = RoundQueue(current, 4, device), RoundLog(current, 4, device)
    one_round = device.capture(lambda: (queue.advance(), log.append()))
    for rounds in (4, 1, 3):
        values = np.random.default_rng(rounds).integers(1 << 62, size=(rounds, words))
        queue.load(values)
        for _ in range(rounds):
            one_round()
        np.testing.assert_array_equal(device.download(log.take(rounds)), values)


@pytest.mark.parametrize("words", [0, 5000, 1 << 21])  # A GPU stages the last.
def test_a_started_download_is_untouched_by_later_writes(words, device):
    array, downloads = device.zeros((words,), np.int64), []
    for value in range(3):
        array.fill(value)
        downloads.append(device.start_download(array))
    for value, finish in enumerate(downloads):
        np.testing.assert_array_equal(finish(), np.full(words, value), strict=True)
