"""Choosing a matrix unit from the provider's options, and saying what was chosen."""

from __future__ import annotations

from clbridge.compiler.methods.matrix_units import LADDERS
from clbridge.compiler.target import Target
from clbridge.plans.plan import Plan
from clbridge.plans.profile import Profile

UNITS = tuple(LADDERS)
#: The units that have given right results on a real card, which "auto" may therefore take.
PROVEN: frozenset[str] = frozenset()


def unit_for(profile: Profile, option: str) -> str | None:
    if option in UNITS:
        return option
    wanted = option == "true" or (option == "auto" and profile.matrix_unit in PROVEN)
    return profile.matrix_unit if wanted else None


def _name(target: Target) -> str:
    return f"{'emulated ' if target.emulated else ''}{target.matrix_unit} matrix unit"


def absence(profile: Profile, cpu: bool) -> str:
    if profile.matrix_unit and cpu:
        return "The CPU variant of the kernels uses no matrix unit."
    return (
        f"{profile.name} has no matrix unit that clbridge can use, so the session runs on the "
        "portable kernels."
    )


def failure(target: Target, reason: str) -> str:
    return (
        f"The {_name(target)} is not used, because {reason}. The session runs on the portable "
        "kernels instead. Update the driver, or report this."
    )


def summary(target: Target, layers: int | None) -> str:
    """``layers`` is how many run on the unit in the latest plan, or None before the first."""
    if layers is None:
        return f"Products in half precision will run on the {_name(target)}."
    if layers:
        return f"{layers} layer(s) run on the {_name(target)}."
    text = (
        f"No layer runs on the {_name(target)}, which serves only products in half precision that "
        "are not very small."
    )
    advice = " If the model is in float32, add the option {'precision': 'float16'}."
    return text if target.half else text + advice


def count_layers(plan: Plan) -> int:
    checked = {check.program for check in plan.checks}
    return len({launch.layer for launch in plan.launches() if launch.kernel.program in checked})
