"""Users' rows, from files and data sets. Values come out as they were written, and no process holds them all."""

from nibble.core.tables.sources import Source, located_source
from nibble.core.tables.table import Table, keep_tables, open_table

__all__ = ["Source", "Table", "keep_tables", "located_source", "open_table"]
