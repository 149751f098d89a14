"""Spellings of a missing value, in lower case."""

# Written by programs, so they are missing values even in a text target.
MISSING_MARKERS = frozenset({
    "", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "(null)", "(blank)", "\\n", "?",
    "#n/a", "#na", "#value!", "#div/0!", "#num!", "#ref!", "#null!", "#name?",
})  # fmt: skip
# As often a class or a survey answer as a missing value.
MISSING_WORDS = frozenset({"none", "nil", "missing", "unknown"})
# Missing among numbers and dates. In a text feature each is a category, as a missing value is.
MISSING_TOKENS = MISSING_MARKERS | MISSING_WORDS | {"-", "--", "–", "—", "."}
