"""`bertmill predict`: applies a model to a text or a file."""
