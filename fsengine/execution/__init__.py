"""The search loop, with its journal, evaluator, typed steps, progress and thread limits."""
