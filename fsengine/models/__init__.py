"""Losses, metrics, ridge regression and gradient boosting."""
