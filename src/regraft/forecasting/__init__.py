"""`retrofit --dry-run`: what a run would gain and what it would cost, from the teacher's config alone."""

from regraft.forecasting.gain import forecast
from regraft.forecasting.result import Forecast

__all__ = ["Forecast", "forecast"]
