"""Contributions, substitutes, effects, rules and summaries of selected features."""
