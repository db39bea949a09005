"""The registry of attacks on classifiers, by method name.

There is one module per attack, and its docstring says whether the attack is score-based, decision-based,
transfer-based or white-box. To add an attack, subclass `base.Method`, append the class to
`_METHOD_CLASSES` and export it from `feint.methods`.
"""

from typing import Any

from feint.classifiers.methods.adba import ADBA
from feint.classifiers.methods.admm.attacks import BoAdmm, BoZoAdmm, ZoAdmm
from feint.classifiers.methods.apgd.method import Apgd
from feint.classifiers.methods.auto.attack import Auto
from feint.classifiers.methods.autozoom import AutoZoom
from feint.classifiers.methods.bandits import Bandits
from feint.classifiers.methods.base import Method
from feint.classifiers.methods.boundary import Boundary
from feint.classifiers.methods.carlini_wagner import CarliniWagner
from feint.classifiers.methods.gfcs import GFCS
from feint.classifiers.methods.hopskipjump import HopSkipJump
from feint.classifiers.methods.nes import Nes
from feint.classifiers.methods.pgd import Pgd
from feint.classifiers.methods.sign_flip import SignFlip
from feint.classifiers.methods.sparse_rs import SparseRS
from feint.classifiers.methods.square import Square
from feint.classifiers.methods.transfer import Transfer
from feint.classifiers.methods.ttba import TtBA
from feint.classifiers.methods.zoo import Zoo
from feint.classifiers.threat_model import Threat
from feint.core.errors import FeintError
from feint.core.registry import resolve_methods

_METHOD_CLASSES: list[type[Method]] = [
    Auto,
    Square,
    SparseRS,
    HopSkipJump,
    TtBA,
    ADBA,
    SignFlip,
    GFCS,
    ZoAdmm,
    BoAdmm,
    BoZoAdmm,
    Nes,
    Zoo,
    AutoZoom,
    Bandits,
    Boundary,
    Transfer,
    CarliniWagner,
    Pgd,
    Apgd,
]
METHODS = {method_class.name: method_class for method_class in _METHOD_CLASSES}


def select_methods(method: Any, threat: Threat, targeted: bool, has_surrogates: bool) -> list[Method]:
    """Resolve the user's `method` argument and validate it against the threat model.

    Args:
        method: A method name, a configured `Method`, or a list of them.
        threat: The threat model.
        targeted: Whether the inputs have target classes.
        has_surrogates: Whether the user supplied surrogate models.

    Returns:
        The configured methods, in the given order.

    Raises:
        FeintError: If a method is incompatible with `threat`, or surrogates are missing or unused.
    """
    methods = resolve_methods(method, METHODS, Method)  # type: ignore[type-abstract]
    for selected in methods:
        if not selected.fits(threat, targeted):
            raise FeintError(
                f"{selected.name} does not fit this threat model ({threat}, "
                f"{'targeted' if targeted else 'untargeted'}): it requires {selected.needs}. "
                f"Methods that fit: {', '.join(list_compatible_methods(threat, targeted))}"
            )
        if selected.surrogates == "needed" and not has_surrogates:
            raise FeintError(
                f"{selected.name} needs torch modules as surrogates; pass surrogates= to feint.evaluate"
            )
    if has_surrogates and all(selected.surrogates == "unused" for selected in methods):
        raise FeintError(
            f"method {', '.join(selected.name for selected in methods)} would ignore the surrogates; "
            "use auto or gfcs, or omit surrogates"
        )
    return methods


def list_compatible_methods(threat: Threat, targeted: bool) -> list[str]:
    """Return the names of the methods that support `threat` without gradients or surrogates."""
    return [
        name
        for name, method_class in METHODS.items()
        if not method_class.gradient_loss
        and method_class.surrogates != "needed"
        and method_class().fits(threat, targeted)
    ]


def list_methods() -> list[tuple[str, str, str]]:
    """Return each method's name, requirements and one-line description."""
    return [
        (name, method_class.needs, (method_class.__doc__ or "").partition("\n")[0])
        for name, method_class in METHODS.items()
    ]
