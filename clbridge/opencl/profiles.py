"""Making a device's ``Profile``."""

from __future__ import annotations

import re

import pyopencl as cl

from clbridge.integers import power_of_two
from clbridge.opencl import drivers
from clbridge.plans.profile import MAX_GROUP, Profile

_VENDORS = {0x1002: "amd", 0x8086: "intel", 0x10DE: "nvidia"}
_EXACT_DIVISION = int(cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
# These cards have the RTX 20's instructions, but no matrix unit to run them on.
_TURING_WITHOUT_UNIT = re.compile(r"\b(GTX 16|MX ?[45]50|T(400|500|550|600|1000|1200|2000)\b)")


def profile_of(device: cl.Device) -> Profile:
    name, extensions = device.name.strip(), device.extensions.split()
    wave = capability = 0
    if "cl_nv_device_attribute_query" in extensions:
        wave = device.warp_size_nv
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    elif "cl_amd_device_attribute_query" in extensions and drivers.is_gpu(device):
        wave = device.wavefront_width_amd
    has_unit = capability >= 75 and not _TURING_WITHOUT_UNIT.search(name)
    largest_group = min(device.max_work_group_size, device.max_work_item_sizes[0], MAX_GROUP)
    return Profile(
        name,
        cpu=drivers.is_cpu(device),
        vendor=_VENDORS.get(device.vendor_id, ""),
        wave=wave,
        local_memory=device.local_mem_size,
        group_limit=power_of_two(largest_group),
        compute_units=device.max_compute_units,
        matrix_unit="nvidia" if has_unit else None,
        capability=capability,
        vector_width=device.native_vector_width_float,
        doubles="cl_khr_fp64" in extensions,
        exact_division=bool(device.single_fp_config & _EXACT_DIVISION),
        max_allocation=device.max_mem_alloc_size,
        global_memory=device.global_mem_size,
    )
