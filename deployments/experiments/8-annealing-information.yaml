# Annealing on information, with the redundancy formula as the article has it.
data: ../data/halves.parquet
target: z
columns: {split: split}
bins: {method: equal-frequency, count: 5}
search: annealing
fitness: {kind: information, shuffles: 10, quantile: 0.9, redundancy: published}
