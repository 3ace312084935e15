"""Writing plans as C, for hosts that have no Python."""
