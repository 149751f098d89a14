# The article's fitness for one subset, in R with infotheo and data frames as the article has it.
# Prints the best of five times in seconds, and the value.
library(infotheo)
table <- read.csv(commandArgs(TRUE)[1])
inputs <- table[-ncol(table)]
target <- table[[ncol(table)]]

fitness <- function() {
  share <- function(y) mutinformation(inputs, y) / entropy(y)
  relevance <- share(target) - quantile(replicate(10, share(sample(target))), 0.9)
  excess <- max(0, multiinformation(inputs) - multiinformation(as.data.frame(lapply(inputs, sample))))
  entropies <- sapply(inputs, entropy)
  relevance * (1 - excess / (sum(entropies) - max(entropies)))
}
cat(min(replicate(5, system.time(fitness())[["elapsed"]])), fitness())
