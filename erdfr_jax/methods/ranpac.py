"""RanPAC: ridge regression on a wide, rectified random projection of the features.

Reference: McDonnell et al., "RanPAC: Random Projections and Pre-trained Models for Continual
Learning", NeurIPS 2023.
"""

from typing import Annotated, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from erdfr_jax.methods.interface import BuiltIn, Session
from erdfr_jax.shapes import Features, Scores
from erdfr_jax.vectors import library_of

PAPERS_WIDTH, WIDENING = 10_000, 16
# Ridges to try, over the mean of the Gram matrix's diagonal. Below these, float32 is singular.
RIDGES = 10.0 ** np.arange(-4, 2)


class RanpacState(NamedTuple):
    projection: Annotated[np.ndarray, "width hidden"]
    inverse: Annotated[np.ndarray, "hidden hidden"]  # Of the Gram matrix plus the ridge.
    weights: Annotated[np.ndarray, "hidden classes"]


def rectified(features: Features, projection: np.ndarray) -> Features:
    return library_of(features).maximum(features @ projection, 0)


def solved(gram: np.ndarray, ridge: float, targets: np.ndarray) -> np.ndarray:
    return cho_solve(cho_factor(gram + ridge * np.eye(len(gram)), overwrite_a=True), targets)


class Ranpac(BuiltIn[RanpacState]):
    def start(self, session: Session) -> RanpacState:
        """Chooses the ridge on a fifth of the base images, as the authors do."""
        count, width = session.features.shape
        hidden_width = self.config.ranpac.width or min(PAPERS_WIDTH, WIDENING * width)
        projection = session.rng.standard_normal((width, hidden_width), np.float32)
        order = session.rng.permutation(count)
        hidden = rectified(session.features[order], projection)
        targets = np.eye(session.labels.max() + 1, dtype=np.float32)[session.labels[order]]
        (held, rest), (answers, known) = (np.split(x, [-(-count // 5)]) for x in (hidden, targets))
        gram, sums = rest.T @ rest, rest.T @ known
        ridge = min(
            RIDGES * (gram.diagonal().mean() + 1e-12),
            key=lambda ridge: np.square(held @ solved(gram, ridge, sums) - answers).mean(),
        )
        inverse = solved(gram + held.T @ held, ridge, np.eye(hidden_width))
        weights = inverse @ (hidden.T @ targets)
        return RanpacState(projection, inverse.astype(np.float32), weights.astype(np.float32))

    def learn(self, state: RanpacState, session: Session) -> RanpacState:
        """The same solution as from all the images at once, by Woodbury's identity."""
        hidden, classes = rectified(session.features, state.projection), session.labels.max() + 1
        weights = np.pad(state.weights, [(0, 0), (0, classes - state.weights.shape[1])])
        spread = hidden @ state.inverse
        gain = np.linalg.solve(np.eye(len(hidden), dtype=np.float32) + spread @ hidden.T, spread).T
        errors = np.eye(classes, dtype=np.float32)[session.labels] - hidden @ weights
        return RanpacState(state.projection, state.inverse - gain @ spread, weights + gain @ errors)

    def score(self, state: RanpacState, features: Features) -> Scores:
        return rectified(features, state.projection) @ state.weights
