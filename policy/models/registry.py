"""The families that nibble knows: every record in `families/`."""

import importlib
import pkgutil

from nibble.core.errors import InputError
from nibble.policy.models import families
from nibble.policy.models.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for file in pkgutil.iter_modules(families.__path__)
    for family in importlib.import_module(f"{families.__name__}.{file.name}").FAMILIES
}


def family_of(model_type: object, name: str = "the base") -> Family:
    for family in FAMILIES.values():
        if model_type in (family.model_type, *family.aliases):
            return family
    known = ", ".join(f"{family.title} ({key})" for key, family in FAMILIES.items())
    raise InputError(f"{name} is a {model_type} model: use one of these architectures: {known}")
