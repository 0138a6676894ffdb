"""Loading, splitting and counting batches. An algorithm that softens targets needs `WeightedTargets`."""

from stretto.data.feed import Feed as Feed
from stretto.data.loader import Loader
from stretto.data.sources import open_feed as open_feed
from stretto.data.spec import BatchSpec
from stretto.data.stream import Stream
from stretto.data.targets import WeightedTargets

__all__ = ["BatchSpec", "Loader", "Stream", "WeightedTargets"]
