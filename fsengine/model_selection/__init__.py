"""Row dependence, splitters, scorers and cross-validation."""
