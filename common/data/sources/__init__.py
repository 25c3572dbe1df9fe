"""Where samples lie."""
