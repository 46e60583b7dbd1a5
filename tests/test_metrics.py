import numpy as np
import pytest

from erdfr_jax import metrics


def test_accuracy_is_per_image_and_split_by_true_class():
    found = metrics.session_metrics(np.array([0, 0, 2, 1, 2, 0]), np.array([0, 0, 0, 1, 2, 2]), 2)
    expected = {"accuracy": 400 / 6, "base_accuracy": 75, "novel_accuracy": 50, "harmonic_mean": 60}
    assert found == pytest.approx(expected)


def test_undefined_metrics_are_none():
    found = metrics.session_metrics(np.array([0]), np.array([0]), 2)
    assert found["novel_accuracy"] is found["harmonic_mean"] is None
    assert metrics.harmonic_mean(0.0, 0.0) == 0


def test_coverage_ignores_classes_with_a_sliver():
    assert metrics.coverage(np.repeat([0, 1, 2], [970, 25, 5]), classes=4) == 2


def test_confusion_counts_cells():
    cells = metrics.confusion(predictions=np.array([1, 1, 0]), labels=np.array([0, 0, 0]))
    assert cells.tolist() == [[0, 0, 1], [0, 1, 2]]
