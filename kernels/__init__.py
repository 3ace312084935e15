"""OpenCL C sources, installed as ``clbridge._kernels``."""
