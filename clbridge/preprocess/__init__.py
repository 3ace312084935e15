"""From a frame to the input of a model."""
