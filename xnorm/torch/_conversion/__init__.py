"""Finding the norms of a model, and converting them in place."""
