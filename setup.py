"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["clbridge", "clbridge.*"]), "clbridge._kernels"],
    package_dir={"clbridge": "clbridge", "clbridge._kernels": "kernels"},
    package_data={
        "clbridge": ["py.typed"],
        "clbridge.native": ["clbridge.*"],
        "clbridge._kernels": ["*/*.cl"],
    },
)
