# One column at a time, by its correlation with the target.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: {kind: ranking, by: pearson}
fitness: r2
