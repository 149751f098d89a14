# An unattended job: the default method, a contract, and a list that changes only for a reason.
data: ../data/churn.parquet
target: churned
expect:
  tenure: {type: number, min: 0, nullable: false}
  plan: {type: text, values: [monthly, yearly, two-year]}
leaks: exclude
keep_previous: true
assess: {folds: 5}
budget: {seconds: 600}
output: ../runs/churn
