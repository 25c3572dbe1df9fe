"""What differs between images, text and speech: the data, the model, the loss and the figures."""
