"""Files, lakes, databases and frames as streams of Arrow batches."""
