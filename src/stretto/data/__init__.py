"""Loaders and datasets, and the splitting and counting of batches."""

from stretto.data.combined import Combined
from stretto.data.feed import Feed as Feed
from stretto.data.loader import Loader
from stretto.data.loader import open_feed as open_feed
from stretto.data.mixture import Mixture
from stretto.data.packed import Packed
from stretto.data.spec import BatchSpec
from stretto.data.stream import Stream
from stretto.data.targets import WeightedTargets
from stretto.data.token_files import TokenFiles

__all__ = ["BatchSpec", "Combined", "Loader", "Mixture", "Packed", "Stream", "TokenFiles", "WeightedTargets"]
