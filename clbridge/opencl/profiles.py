"""Making a device's ``Profile``."""

from __future__ import annotations

import re

import pyopencl as cl

from clbridge.integers import power_of_two
from clbridge.opencl import drivers
from clbridge.plans.profile import MAX_GROUP, Profile

_VENDORS = {0x1002: "amd", 0x8086: "intel", 0x10DE: "nvidia"}
_SUB_GROUP_SIZES_INTEL = 0x4108
_EXACT_DIVISION = int(cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
# These cards have the RTX 20's instructions, but no matrix unit to run them on.
_TURING_WITHOUT_UNIT = re.compile(r"\b(GTX 16|MX ?[45]50|T(400|500|550|600|1000|1200|2000)\b)")


def _unit_of(device: cl.Device, wave: int, capability: int) -> str | None:
    if capability >= 75:
        return None if _TURING_WITHOUT_UNIT.search(device.name) else "nvidia"
    # AMD's own driver names a device by its instruction set, and only it has the built-ins.
    if wave == 32 and (generation := re.match(r"gfx(11\d|120)", device.name)):
        return "rdna4" if generation[1] == "120" else "rdna3"
    if "cl_intel_subgroup_matrix_multiply_accumulate" in device.extensions.split():
        sizes = memoryview(drivers.query(device, _SUB_GROUP_SIZES_INTEL, 256) or b"").cast("P")
        return {8: "arc", 16: "xe2"}.get(min(sizes, default=0))
    return None


def profile_of(device: cl.Device) -> Profile:
    name, extensions = device.name.strip(), device.extensions.split()
    wave = capability = 0
    if "cl_nv_device_attribute_query" in extensions:
        wave = device.warp_size_nv
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    elif "cl_amd_device_attribute_query" in extensions and drivers.is_gpu(device):
        wave = device.wavefront_width_amd
    largest_group = min(device.max_work_group_size, device.max_work_item_sizes[0], MAX_GROUP)
    return Profile(
        name,
        cpu=drivers.is_cpu(device),
        vendor=_VENDORS.get(device.vendor_id, ""),
        wave=wave,
        local_memory=device.local_mem_size,
        group_limit=power_of_two(largest_group),
        compute_units=device.max_compute_units,
        matrix_unit=_unit_of(device, wave, capability),
        capability=capability,
        vector_width=device.native_vector_width_float,
        doubles="cl_khr_fp64" in extensions,
        long_atomics="cl_khr_int64_base_atomics" in extensions,
        exact_division=bool(device.single_fp_config & _EXACT_DIVISION),
        max_allocation=device.max_mem_alloc_size,
        global_memory=device.global_mem_size,
    )
