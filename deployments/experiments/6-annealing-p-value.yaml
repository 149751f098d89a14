# Annealing on the coefficients' mean p-value, with all pairwise products.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: annealing
fitness: {kind: p-value, interactions: true}
