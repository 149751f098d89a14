# Annealing on validation R², with all pairwise products.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: annealing
fitness: {kind: r2, interactions: true}
