# The article's method: annealing on corrected information.
data: ../data/surface.parquet
target: z
search: {kind: annealing, chains: 8}
fitness: information
output: ../runs/surface
