"""HTML, plots and terminal output of a finished result. This package computes no statistics."""
