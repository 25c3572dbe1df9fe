"""How the ranks agree on a model."""
