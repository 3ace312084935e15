"""From a frame to its result: ``Pipeline``, its tasks, and ``Tiler``."""
