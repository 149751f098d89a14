"""Read a column as factors, or sets of levels: a category, integer codes or a date's parts."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from fsengine.kernels.arrays import Array
from fsengine.preprocessing.binned_features import FINE_BINS

KNOT_COUNT = 8  # of a trend, about as many as the additive model has
TAIL_FRACTION = 0.005  # of the rows at each end, where a trend is constant
HOUR, DAY, WEEK, YEAR = 3600, 86_400, 604_800, 31_557_600  # in seconds


class Part(StrEnum):
    """What a factor's levels are. A verdict's reason shows the value."""

    LEVELS = "levels"
    CODES = "values as categories"
    HOUR = "hour"
    WEEKDAY = "weekday"
    MONTH = "month"
    HOUR_OF_WEEK = "hour of the week"


class Factor(NamedTuple):
    codes: Array  # each row's level; a missing value is one
    level_count: int
    terms: Array | None = None  # levels × terms, if the levels' effects lie on a curve


def make_factor(values: Array) -> Factor:
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    return Factor(codes, len(levels))


def make_trend(values: Array) -> Factor:
    """A linear spline. Its terms are a constant, a line, a missing flag and hat functions."""
    codes, levels = pd.factorize(values.astype(float), use_na_sentinel=False)
    quantiles = np.linspace(TAIL_FRACTION, 1 - TAIL_FRACTION, KNOT_COUNT)
    knots = np.unique(np.quantile(levels[codes[~np.isnan(values)]], quantiles))
    line = (levels.clip(knots[0], knots[-1]) - knots.mean()) / (knots.std() or 1)
    position = np.interp(levels, knots, np.arange(len(knots)))
    hats = np.maximum(0, 1 - np.abs(position[:, None] - np.arange(len(knots))))
    terms = np.column_stack([np.ones(len(levels)), line, np.isnan(levels), hats])
    return Factor(codes, len(levels), np.nan_to_num(terms))


def make_periods(seconds: Array) -> Factor:
    """Equally long periods, which follow a date more closely than its trend does."""
    offsets = seconds - np.nanmin(seconds)
    return make_factor(np.floor(offsets / (np.nanmax(offsets) + 1) * FINE_BINS))


def list_calendar_parts(seconds: Array) -> list[Part]:
    """The parts whose cycle the dates span more than once. Within one cycle, a part is a trend."""
    span = np.fmax.reduce(seconds) - np.fmin.reduce(seconds)
    cycles = {Part.HOUR: DAY, Part.WEEKDAY: WEEK, Part.MONTH: YEAR, Part.HOUR_OF_WEEK: WEEK}
    parts = [part for part, cycle in cycles.items() if span > cycle]
    has_hours = len(pd.unique(seconds[~np.isnan(seconds)] // HOUR % 24)) > 2  # DST makes two
    return [part for part in parts if has_hours or part in (Part.WEEKDAY, Part.MONTH)]


def extract_part(values: Array, part: Part) -> Factor:
    """Dates are seconds since 1970 in UTC. The hour of the week absorbs a time zone's offset."""
    match part:
        case Part.HOUR:
            return make_factor(values // HOUR % 24)
        case Part.WEEKDAY:
            return make_factor(values // DAY % 7)
        case Part.HOUR_OF_WEEK:
            return make_factor(values // HOUR % (WEEK // HOUR))
        case Part.MONTH:
            months = np.nan_to_num(values).astype("datetime64[s]").astype("datetime64[M]")
            return make_factor(np.where(np.isnan(values), np.nan, months.astype(int) % 12))
        case Part.LEVELS | Part.CODES:
            return make_factor(values)
