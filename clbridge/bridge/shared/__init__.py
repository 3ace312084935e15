"""The shared route: Direct3D 12 buffers that OpenCL and DirectML both work in."""
