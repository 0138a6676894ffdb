"""Short trial runs that choose a setting, and leave the real run's objects as they were."""

from stretto.tuning.fastest import Fastest, find_fastest
from stretto.tuning.range_test import RangeTest, find_learning_rate

__all__ = ["Fastest", "RangeTest", "find_fastest", "find_learning_rate"]
