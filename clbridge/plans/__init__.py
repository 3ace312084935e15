"""Profiles and plans, which are plain data. Nothing here needs a driver."""
