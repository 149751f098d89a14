"""Selection, its stored formats and their migration."""
