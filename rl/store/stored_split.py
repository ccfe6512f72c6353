"""held_out.json: the SFT rows that a run validates on. A row that it has trained on must never join them."""

from collections.abc import Collection
from pathlib import Path

from nibble.core.files import read_versioned, write_versioned
from nibble.core.tables import open_table
from nibble.policy.base.source import find_source
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.settings import ModelChoice
from nibble.rl.data.sft_data import SftData, read_sft_data
from nibble.rl.data.split_by_ids import held_out_by_ids
from nibble.rl.recipe.schema import SftSettings
from nibble.rl.recipe.stored import read_stored_recipe
from nibble.rl.store.checkpoints import list_checkpoints

FORMAT_VERSION, NAME = 1, "held_out.json"


def read_run_data(run_dir: Path, sft: SftSettings, model: ModelChoice, chat: ChatSettings, budget: int) -> SftData:
    """`sft.data`, split as the stored run split it, unless `sft.validation` asks for another share."""
    assert sft.data
    table, share = open_table(sft.data, rereads=False), sft.validation
    base = find_source(model.base, model.layers).folder

    def read(held_out: Collection[str] | None) -> SftData:
        return read_sft_data(table, base, budget, chat, share, held_out)

    if share == 0 or not list_checkpoints(run_dir / "checkpoints"):
        return read(None)
    if not (run_dir / NAME).exists():  # An older nibble began it.
        began = read_stored_recipe(run_dir).sft if share is None else sft
        return read(held_out_by_ids(table, base, chat, began.validation if began else None))
    split = read_versioned(run_dir / NAME, FORMAT_VERSION)
    data = read(split["rows"] if share in (None, split["validation"]) else None)
    has_lost_them_all = split["rows"] and not data.held_out
    return read(None) if has_lost_them_all else data


def write_split(file: Path, validation: float | None, data: SftData) -> None:
    write_versioned(file, FORMAT_VERSION, {"validation": validation, "rows": sorted(data.held_out)})
