"""Validation, type inference, encoding, binning and leak detection."""
