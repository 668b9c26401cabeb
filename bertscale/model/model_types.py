"""The `model_type`s that have a family. Listing them imports none, so it needs no torch."""

import importlib.util
import pkgutil

FAMILIES_PACKAGE = "bertscale.model.families"


def model_types() -> list[str]:
    """Return the `model_type` of every family. Each is the name of its module, with `-` for `_`."""
    package = importlib.util.find_spec(FAMILIES_PACKAGE)
    assert package is not None
    modules = pkgutil.iter_modules(package.submodule_search_locations)
    return sorted(module.name.replace("_", "-") for module in modules)
