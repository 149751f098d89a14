"""Prefect flows for feature selection, and the command line on top of them."""

# Lazy, since the command line and Prefect's plugin scan both import this package.
lazy from fsengine_flows.blocks import SelectionSpec
lazy from fsengine_flows.compare import compare_methods
lazy from fsengine_flows.selection import select_features, selection_flow

__all__ = ["SelectionSpec", "compare_methods", "select_features", "selection_flow"]
