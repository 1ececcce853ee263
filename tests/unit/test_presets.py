"""How the preset search orders preprocessing choices."""

import numpy as np

from common.interop.mxnet.presets import Preset, PresetScore, rank_scores


def create_score(name, correct_count, loss):
    return PresetScore(Preset(name, (0,), (1,)), np.arange(100) < correct_count, loss)


def test_rank_scores_accuracies_within_noise_orders_by_loss():
    cases = [("poor", 50, 0.1), ("top", 90, 0.5), ("fair", 70, 0.9), ("close", 88, 0.3)]
    scores = [create_score(*case) for case in cases]
    assert [score.preset.name for score in rank_scores(scores)] == ["close", "top", "fair", "poor"]
