# Greedy search on the F statistic. The article also runs it backward.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: forward
fitness: f-statistic
