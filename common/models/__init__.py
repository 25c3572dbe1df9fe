"""Building models, and the few that torchvision lacks."""
