"""A reward with the long tail of a test suite or a remote judge. It is random, so every group is trained."""

import math
import random
import time

MEDIAN_SECONDS, SIGMA = 0.5, 1.2


def reward() -> float:
    time.sleep(random.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA))
    return random.random()
