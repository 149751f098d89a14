# One of praznik's filters on byte codes, the last column being the target.
# Prints the best of three times in seconds, and the selected columns counted from 0.
library(praznik)
arguments <- commandArgs(TRUE)
rows <- as.integer(arguments[2])
bytes <- as.integer(readBin(arguments[1], "raw", file.size(arguments[1])))
columns <- lapply(seq_len(length(bytes) / rows), function(j) factor(bytes[(j - 1) * rows + 1:rows]))
inputs <- as.data.frame(columns[-length(columns)], col.names = paste0("c", seq_len(length(columns) - 1)))
rank <- function() get(arguments[3])(inputs, columns[[length(columns)]], k = 20, threads = 1)
cat(min(replicate(3, system.time(rank())[["elapsed"]])), rank()$selection - 1)
