"""Sets the head's scale and the later classes' bias, with no old image and no test image."""

import numpy as np
from scipy.special import expit, log_softmax

from erdfr_jax.config import Favour

# What moving the offset by one deviation of the margins must gain, times the root of the number
# of shots: a few noisy shots then leave it near the place where training put it.
CAUTION = 0.3
# Real old images stray into new classes about this many times as often as samples do.
PESSIMISM = 1.5


def likeliest_scale(cosines: np.ndarray, labels: np.ndarray) -> float:
    """The scale under which held-out images are likeliest. [count, classes], [count]."""
    scales = np.geomspace(2, 128, 37)
    # As in Platt scaling, one imagined mistake keeps a faultless sample from claiming certainty.
    doubt = 1 / (len(labels) + 2)

    def likelihood(scale: float) -> float:
        logs = log_softmax(np.float32(scale) * cosines, axis=1)
        return (1 - doubt) * logs[np.arange(len(labels)), labels].mean() + doubt * logs.mean()

    return float(max(scales, key=likelihood))


def margins(scores: np.ndarray, labels: np.ndarray, base_classes: int) -> np.ndarray:
    """[count, 2]: by how much the best later class beats the best base class, and whether the
    sample is classified rightly should its own side win."""
    base, later = scores[:, :base_classes], scores[:, base_classes:]
    best = np.where(labels < base_classes, base.argmax(1), base_classes + later.argmax(1))
    return np.column_stack([later.max(1) - base.max(1), best == labels]).astype(np.float32)


def best_offset(
    base: np.ndarray, later: np.ndarray, base_share: float, favour: Favour, neutral: float
) -> float:
    """The later classes' bias, from the `margins` of replayed base samples and left-out shots."""
    deviation = max(later[:, 0].std(), base[:, 0].std(), 1e-6)
    moves = np.linspace(-4, 4, 321)
    offsets = neutral + deviation * moves

    def accuracy(side: np.ndarray, sign: int) -> np.ndarray:
        # A soft threshold, so that no single shot decides.
        wins = expit(sign * (side[:, :1] + offsets) / (0.15 * deviation))
        return (side[:, 1:] * wins).mean(0)

    old, new = accuracy(base, -1), accuracy(later, 1)
    old *= (old / max(old[0], 1e-9)) ** (PESSIMISM - 1)
    if favour == "overall":
        goal = base_share * old + (1 - base_share) * new
    else:
        goal = 2 * old * new / np.maximum(old + new, 1e-9)
    return float(offsets[np.argmax(goal - CAUTION * np.abs(moves) / np.sqrt(len(later)))])
