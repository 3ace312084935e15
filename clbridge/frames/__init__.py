"""Plain data about frames, in NumPy alone, shared by pre- and post-processing."""
