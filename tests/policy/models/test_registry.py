"""The records of the families, against transformers' models."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from nibble.policy.models import families
from nibble.policy.models.anatomy import Mixer, remembered_anatomy
from tests.support.models.stock_models import make_stock


def test_reading_the_records_loads_no_torch():
    code = "import sys, nibble.policy.models.registry; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_family_is_a_short_file():
    files = list(Path(families.__file__).parent.glob("*.py"))
    assert len(files) > 10 and statistics.median(len(file.read_text().splitlines()) for file in files) < 80


@pytest.mark.parametrize(
    ("kind", "mixers", "routed", "top_k"),
    [
        ("qwen3_moe", [Mixer("attention", 4, 2, 24, 24)] * 3, {0: (6, 48, 64), 2: (6, 48, 64)}, 2),
        ("mistral", [Mixer("attention", 4, 2, 28, 28, 11)] * 2, {}, 0),
        ("deepseek_v3", [Mixer("latent", 4, 4, 32, 20)] * 3, {1: (12, 48, 64), 2: (12, 48, 64)}, 5),
        (
            "qwen3_5_text",
            [Mixer("delta_net", 8, 2, 12, 20), Mixer("attention", 4, 2, 28, 28), Mixer("delta_net", 8, 2, 12, 20)],
            {},
            0,
        ),
        (
            "gpt_oss",
            [Mixer("attention", 4, 2, 28, 28, 11), Mixer("attention", 4, 2, 28, 28)],
            dict.fromkeys([0, 1], (6, 160, 64)),
            3,
        ),
        (
            "gemma4_text",
            [Mixer("attention", 8, 4, 28, 28, 11), Mixer("attention", 8, 2, 40, 40)],
            dict.fromkeys([0, 1], (6, 48, 64)),
            3,
        ),
    ],
)
def test_an_anatomy_has_the_configs_sizes_and_is_remembered_whole(kind, mixers, routed, top_k):
    config = json.loads(make_stock(kind).config.to_json_string())
    anatomy = remembered_anatomy(config, kind)
    assert (list(anatomy.mixers), anatomy.routed, anatomy.top_k) == (mixers, routed, top_k)
    assert remembered_anatomy(config, kind) == anatomy
