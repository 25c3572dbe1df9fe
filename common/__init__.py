"""What the training scripts share. Scripts call this package; it never calls a script."""
