# Greedy search on a linear model's validation R². The article also runs it backward.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: forward
fitness: r2
