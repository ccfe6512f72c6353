"""Llama: a dense decoder with grouped-query attention."""

from nibble.policy.models.family import Family

FAMILIES = (Family("llama", "Llama"),)
