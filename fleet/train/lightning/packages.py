"""Lightning comes as two packages with the same contents, and each refuses the other's objects."""

import importlib
import importlib.util
import sys
from typing import Any

from fleet.system import versions

_DISTRIBUTIONS = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}


def _installed() -> list[Any]:
    """The installed packages. One that the program has imported comes first."""
    names = sorted(_DISTRIBUTIONS, key=lambda name: name not in sys.modules)
    found = [importlib.import_module(name) for name in names if importlib.util.find_spec(name.partition(".")[0])]
    if not found:
        raise ModuleNotFoundError("Lightning is not installed; run `pip install lightning`", name="lightning")
    # One may be there only because something else needs it, so its version matters only once its Trainer is used.
    if not any(versions.supports(_DISTRIBUTIONS[package.__name__], package.__version__) for package in found):
        require_supported(found[0])
    return found


def require_supported(package: Any) -> None:
    versions.require(_DISTRIBUTIONS[package.__name__], package.__version__)


PACKAGES = _installed()

Callback: Any = type("Callback", tuple(package.Callback for package in PACKAGES), {})
_environments = [importlib.import_module(f"{package.__name__}.plugins.environments") for package in PACKAGES]
Environment: Any = type("Environment", tuple(module.LightningEnvironment for module in _environments), {})


def package_of(trainer: object) -> Any:
    for package in PACKAGES:
        if isinstance(trainer, package.Trainer):
            require_supported(package)
            return package
    raise TypeError(f"expected a Lightning Trainer, not a {type(trainer).__name__}")
