"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak), which need no download."""

import numpy as np

from erdfr_jax.data.images import Dataset, Split, is_test


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, -1)
    whole, testing = Split(digits.target, images.__getitem__), is_test(digits.target)
    return Dataset(list("0123456789"), whole.part(~testing), whole.part(testing))
