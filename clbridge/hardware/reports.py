"""``DeviceReport``, a plain record of what one driver or API says about one device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["gpu", "npu", "accelerator", "cpu", "software"]
Source: TypeAlias = Literal["opencl", "directml", "cuda", "hip", "onnxruntime", "system"]

AMD, APPLE, ARM, INTEL, MICROSOFT = 0x1002, 0x106B, 0x13B5, 0x8086, 0x1414
NVIDIA, QUALCOMM = 0x10DE, 0x5143
_MESA, _SWIFTSHADER, _BASIC_RENDER_DRIVER = 0x10005, 0x1AE0, 0x8C

VENDORS = {
    AMD: "AMD",
    APPLE: "Apple",
    ARM: "Arm",
    INTEL: "Intel",
    MICROSOFT: "Microsoft",
    NVIDIA: "NVIDIA",
    QUALCOMM: "Qualcomm",
    _MESA: "Mesa",
    _SWIFTSHADER: "Google",
}
# AMD's CPUs and NPUs have an id of their own, and Windows knows Qualcomm by the letters "QCOM".
_ALIASES = {0x1022: AMD, 0x4D4F4351: QUALCOMM}


class PciAddress(NamedTuple):
    domain: int | None  # Windows and AMD's OpenCL leave it out.
    bus: int
    device: int
    function: int

    @classmethod
    def parse(cls, text: str) -> PciAddress | None:
        """Parse an address such as ``0000:01:00.0``, or return None if it is malformed."""
        try:
            return cls(*(int(part, 16) for part in text.replace(".", ":").split(":")))
        except (TypeError, ValueError):
            return None

    def agrees(self, other: PciAddress) -> bool:
        domains = {self.domain, other.domain} - {None}
        return self[1:] == other[1:] and len(domains) < 2

    def __str__(self) -> str:
        domain = "" if self.domain is None else f"{self.domain:04x}:"
        return f"{domain}{self.bus:02x}:{self.device:02x}.{self.function:x}"


@dataclass(frozen=True)
class DeviceReport:
    """One source's facts about a device. A missing fact is None, and a missing name is empty."""

    source: Source
    name: str
    vendor: int
    kind: Kind = "gpu"
    #: The source's own number for it: a ``device_id``, or its index in an OpenCL platform.
    number: int | None = None
    #: Which of the source's lists it is in: an OpenCL platform's index, or a provider's name.
    group: int | str | None = None
    luid: int | None = None
    uuid: str | None = None
    pci: PciAddress | None = None
    memory: int | None = None
    integrated: bool | None = None
    #: Its place in Windows' order of performance.
    rank: int | None = None
    #: An adapter for a remote or virtual display, which borrows a real GPU's name.
    display_only: bool = False
    #: Whether a plugin offers it. Such a provider takes its device from the offer.
    from_plugin: bool = False
    #: The ``cl.Device`` or ``OrtEpDevice``.
    handle: Any = field(default=None, compare=False, repr=False)

    @property
    def list_key(self) -> tuple[Source, int | str | None]:
        """Identifies the list that the report comes from. No list has a device twice."""
        return self.source, self.group


def vendor_of(number: int, name: str = "") -> int:
    """Return the PCI vendor id. Apple's and Qualcomm's OpenCL drivers report other numbers."""
    number = _ALIASES.get(number, number)
    if number in VENDORS:
        return number
    words = name.lower().replace("(", " ").split()
    return next((known for known, word in VENDORS.items() if word.lower() in words), number)


def is_software(vendor: int, device: int | None = None) -> bool:
    """Whether these PCI ids belong to a GPU that is emulated on the CPU."""
    if vendor == MICROSOFT:
        return device in (None, _BASIC_RENDER_DRIVER)
    return vendor in (_MESA, _SWIFTSHADER)
