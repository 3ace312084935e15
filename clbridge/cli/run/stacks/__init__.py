"""Stacks: arrays with slices, time points or any number of channels, in TIFF and .npy files."""
