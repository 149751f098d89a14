# Boosted trees' own importance, with the article's slow learning rate.
data: ../data/halves.parquet
target: z
columns: {split: split}
search:
  kind: ranking
  by:
    kind: lightgbm
    params: {n_estimators: 500, num_leaves: 13, learning_rate: 0.0001, min_data_in_leaf: 100,
             bagging_fraction: 0.9, bagging_freq: 1}
fitness: lightgbm
