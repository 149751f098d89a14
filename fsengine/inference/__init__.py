"""Score tests, interaction scans and multiple testing: which columns are eligible."""
