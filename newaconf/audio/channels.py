"""Several channels as one."""

import numpy as np
from numpy.typing import NDArray

# Below this correlation, the mean of two channels would lose three quarters of their power.
_OPPOSED = -0.5
_STRIDE = 7  # A share of the samples is enough to tell.


def downmix(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean [time] of [time, channels], once any channel that would cancel those before it is inverted.

    A miswired lead, or a balanced microphone in a stereo socket, records such a channel.
    """
    count = block.shape[1]
    if count == 1 or not len(block):
        return block[:, 0]
    with np.errstate(all="ignore"):  # Samples that are not finite stay so, and the caller refuses them.
        covariance = np.cov(block[::_STRIDE].T.copy(), bias=True)
        signs = np.zeros(count, np.float32)
        for channel, row in enumerate(covariance):
            spread = np.sqrt(row[channel] * (signs @ covariance @ signs))
            signs[channel] = -1 if row @ signs < _OPPOSED * spread else 1
        # A product, because numpy's mean over so short an axis takes longer than decoding does.
        return block @ (signs / count)
