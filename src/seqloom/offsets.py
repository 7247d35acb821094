"""The bounds of rows that lie end to end in one flat array."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Return where each row starts, then where the last one stops.

    lengths  3 2 4
    offsets  0 3 5 9
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
