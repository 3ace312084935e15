"""``Target``: the device and the settings for which a model is compiled."""

from __future__ import annotations

from typing import NamedTuple

from clbridge.compiler.expressions import FLOAT64, STORED
from clbridge.plans.layout import DType
from clbridge.plans.profile import Profile


class Target(NamedTuple):
    profile: Profile
    #: Whether to use the CPU variant of the kernels.
    cpu: bool = False
    #: Whether the operands of a float32 model's products may be stored in half.
    half: bool = False
    #: Whether the model's inputs have fixed shapes. If not, few programs may serve all sizes.
    fixed: bool = True
    #: The matrix unit to use. It is emulated unless it is the profile's own.
    matrix_unit: str | None = None

    @property
    def emulated(self) -> bool:
        return self.matrix_unit != self.profile.matrix_unit

    def supports(self, dtype: DType) -> bool:
        return dtype in STORED and (self.profile.doubles or dtype != FLOAT64)
