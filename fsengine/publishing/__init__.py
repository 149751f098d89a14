"""The gate, the history and atomic writes of the output directory."""
