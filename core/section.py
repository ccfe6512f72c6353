"""The base of every part of a recipe."""

from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, field_validator


class Section(BaseModel):
    """A part of a recipe: immutable, with no unknown keys and no NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def changed(self, **keys: Any) -> Self:
        """A copy with these keys, validated as the original was."""
        return self.model_validate({name: getattr(self, name) for name in self.model_fields_set} | keys)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: Any) -> Any:
        annotation = cls.model_fields[info.field_name].annotation
        if (value is False or value == "off") and "disabled" in get_args(annotation):
            return "disabled"
        # YAML reads `yes` and `off` as booleans, which Pydantic would take for 1 and 0.
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this key does not take true or false, which is how YAML reads yes, no, on and off too")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("no name or path holds a NUL: within double quotes, write a backslash as \\\\")
        return value
