"""Why a column is not a candidate feature. Each value is the sentence that a selection stores."""

from enum import StrEnum


class LeakReason(StrEnum):
    MISSINGNESS = "whether it is filled gives the target away"
    RECODING = "it is the target in another coding"
    NEAR_PERFECT_FIT = "alone, it all but reproduces the target"
    PARTIAL_MISSINGNESS = "whether it is filled gives the target away in part of the rows"
    NEAR_COPY = "it matches the target in nearly every row"
    FORMULA = "the target is a sum or a product of it and a few other columns"
    TARGET_ENCODING = "it is a mean of the target that includes the row's own value"


class ExclusionReason(StrEnum):
    # With the verdict "set aside".
    CONSTANT = "constant"
    EMPTY = "empty"
    NESTED = "nested values"
    ROW_COUNTER = "a row counter"
    INTEGER_ID = "an id: a different whole number in every row"
    TEXT_ID = "an id: nearly every value is different"
    FREE_TEXT = "free text"
    RARE_CATEGORIES = "no category is frequent enough to learn from"
    UNPARSED_DIGITS = "holds digits that could not be read as numbers, dates or durations"
    DROPPED_BY_SCHEMA = "dropped by the schema"
    MISSINGNESS_LEAK = f"a likely leak: {LeakReason.MISSINGNESS}"
    RECODING_LEAK = f"a likely leak: {LeakReason.RECODING}"
    NEAR_PERFECT_FIT_LEAK = f"a likely leak: {LeakReason.NEAR_PERFECT_FIT}"
    PARTIAL_MISSINGNESS_LEAK = f"a likely leak: {LeakReason.PARTIAL_MISSINGNESS}"
    NEAR_COPY_LEAK = f"a likely leak: {LeakReason.NEAR_COPY}"
    FORMULA_LEAK = f"a likely leak: {LeakReason.FORMULA}"
    TARGET_ENCODING_LEAK = f"a likely leak: {LeakReason.TARGET_ENCODING}"

    # With the verdict "ignored".
    IGNORED = "listed in columns.ignore"
    INDEX = "the frame's index; reset_index() makes it a candidate"
    GROUP = "used as columns.group"
    TIME = "used as columns.time"
    WEIGHT = "used as columns.weight"
    SPLIT = "used as columns.split"
    EXPOSURE = "used as columns.exposure"
    EVENT = "used as columns.event"
    FREQUENCY = "used as columns.frequency"
    WINDOW = "used as data.window; columns.force makes it a candidate"


LEAK_EXCLUSIONS = frozendict({each: ExclusionReason[f"{each.name}_LEAK"] for each in LeakReason})
