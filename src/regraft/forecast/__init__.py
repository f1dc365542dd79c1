"""`retrofit --dry-run`: what a run would gain and what it would cost, from the teacher's config alone."""

from regraft.forecast.gain import forecast
from regraft.forecast.result import Forecast

__all__ = ["Forecast", "forecast"]
