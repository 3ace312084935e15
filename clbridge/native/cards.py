"""The kinds of card that generated code has plans for, in the order in which it tries them."""

from __future__ import annotations

from typing import NamedTuple

from clbridge.plans.profile import Profile


class Card(NamedTuple):
    """The runtime tests the fields after the profile. A plan's build and checks test the rest."""

    profile: Profile
    vendor_id: int = 0
    name_start: str = ""
    extension: str = ""


_NVIDIA = Profile("NVIDIA's cards", vendor="nvidia", wave=32)
_AMD = Profile("AMD's cards", vendor="amd", wave=32)
_INTEL = Profile("Intel's cards", vendor="intel")
_XMX = "cl_intel_subgroup_matrix_multiply_accumulate"


def _with_unit(profile: Profile, name: str, unit: str, capability: int = 0) -> Profile:
    local_memory = 49152 if unit == "nvidia" else 65536
    return profile._replace(
        name=name, matrix_unit=unit, local_memory=local_memory, capability=capability
    )


CARDS = (
    Card(_with_unit(_NVIDIA, "NVIDIA's cards from the RTX 30 on", "nvidia", 80), 0x10DE),
    Card(_with_unit(_NVIDIA, "NVIDIA's RTX 20", "nvidia", 75), 0x10DE),
    Card(_with_unit(_AMD, "AMD's RDNA 3", "rdna3"), 0x1002, "gfx11"),
    Card(_with_unit(_AMD, "AMD's RDNA 4", "rdna4"), 0x1002, "gfx120"),
    Card(_with_unit(_INTEL, "Intel's Arc A", "arc"), 0x8086, extension=_XMX),
    Card(_with_unit(_INTEL, "Intel's Xe2", "xe2"), 0x8086, extension=_XMX),
    Card(_NVIDIA, 0x10DE),
    Card(_AMD, 0x1002),
    Card(Profile("any card")),
    Card(Profile("a card with small work groups", group_limit=32)),
)
