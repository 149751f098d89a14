"""The stages of a run: Source → Dataset → Problem → SearchResult → Findings → Selection."""
