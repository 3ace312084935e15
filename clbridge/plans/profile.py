"""``Profile``: all that planning knows about a device."""

from __future__ import annotations

from typing import NamedTuple

from clbridge.errors import BridgeError

#: No kernel gains from a larger work group than this.
MAX_GROUP = 256


class Profile(NamedTuple):
    """The defaults describe a mid-range graphics card of no particular vendor."""

    name: str
    cpu: bool = False
    #: "amd", "intel" or "nvidia". It is empty for any other.
    vendor: str = ""
    #: The work items that run in lockstep, or 0 if the compiler chooses that for each kernel.
    wave: int = 0
    local_memory: int = 2**15
    #: The most work items in a group, which is a power of two.
    group_limit: int = MAX_GROUP
    compute_units: int = 40
    matrix_unit: str | None = None
    #: NVIDIA's compute capability, such as 86. It is 0 for other devices.
    capability: int = 0
    #: The floats in one of a CPU's vector registers.
    vector_width: int = 1
    doubles: bool = True
    #: Whether it has atomic operations on 64 bits.
    long_atomics: bool = False
    #: Whether division and square roots can be correctly rounded.
    exact_division: bool = True
    max_allocation: int = 2**31
    global_memory: int = 2**33

    @property
    def group(self) -> int:
        """The size of a work group whose items wait for one another at barriers."""
        return min(self.group_limit, 128)

    @property
    def many_registers(self) -> bool:
        """Whether a work item can have about 250 registers. Intel's have at most 128."""
        return self.vendor in ("amd", "nvidia")

    @property
    def pixel_group(self) -> tuple[int, int]:
        """The work group of a kernel in which each work item has one place in a picture."""
        across = min(self.group_limit, 32)
        return across, self.group_limit // across

    def check_allocation(self, nbytes: int) -> None:
        if nbytes > self.max_allocation:
            raise BridgeError(
                f"{nbytes:,} bytes are needed in one buffer, but {self.name} allows "
                f"{self.max_allocation:,}. Use a smaller size or batch."
            )
