"""One pass over a source that keeps a deterministic sample of its rows."""
