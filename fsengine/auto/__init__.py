"""The default method: ranking, search and size rule."""
