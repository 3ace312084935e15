"""Which OpenCL device is which provider's device."""
