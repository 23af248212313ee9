"""Asking about one's own photos."""

from .predictor import Predictor
from .search import RegionSearch

__all__ = ["Predictor", "RegionSearch"]
