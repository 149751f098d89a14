# Greedy search on boosted trees' validation R². The article also runs it backward.
data: ../data/halves.parquet
target: z
columns: {split: split}
search: forward
fitness:
  kind: lightgbm
  params: {n_estimators: 50, num_leaves: 11, learning_rate: 0.1, min_data_in_leaf: 100,
           bagging_fraction: 0.9, bagging_freq: 1}
