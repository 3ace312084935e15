"""Tensors, programs and drivers: what the three stages stand on."""
