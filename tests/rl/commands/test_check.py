import pytest
from transformers import AutoTokenizer

from tests.support.builders import nibble_command, tiny_glm
from tests.support.commands import Command
from tests.support.models.oracle import save_sharded, stored_in
from tests.support.models.stock_models import make_stock
from tests.support.toy_envs import env_id


@pytest.fixture
def keys(tmp_path):
    """A base whose last layers `check` does not load."""
    make_stock("glm_moe_dsa", num_hidden_layers=5, vocab_size=448).save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(tiny_glm()).save_pretrained(tmp_path / "base")
    return ["check", "mario-tiny", f"model.base={tmp_path / 'base'}", f"run_dir={tmp_path / 'run'}"]


@pytest.mark.slow
def test_a_sound_recipe_passes_every_check_on_its_own_layout_and_leaves_nothing(keys, tmp_path):
    printed = Command(*keys, "model.lora.targets=[mlp,experts]", "trainer={ranks: 2, ep: 2}").finish().stdout
    lines = printed.partition("--- sample 1 of")[0].splitlines()
    assert printed.count("⟦") > 3 and "tokens, of which the 1 in ⟦⟧ carry a loss" in printed
    names = ["recipe", "checkpoint", "LoRA", "kernels", "trainer", "engine", "teacher", "episodes", "samples"]
    assert [line.split(":")[0] for line in lines] == [f"ok  {name}" for name in names]
    # Rank 8: three projections of 64 x 128, and 4 layers of 6 experts of 64 x 48, whose gate and up share an A.
    mlp, experts = 3 * 8 * (64 + 128), 4 * 6 * 8 * (2 * 64 + 3 * 48)
    assert lines[2].endswith(f"{mlp + experts:,} parameters: {mlp:,} on mlp, {experts:,} on experts")
    assert "the first 2 layers" in lines[4]
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.slow
def test_an_environment_that_breaks_fails_the_check_with_its_traceback_and_leaves_no_process(keys):
    command = Command(*keys, f"env.id={env_id('Broken')}", "sft=null").finish(status=1)
    assert "the environment broke" in command.stderr and "episode" not in command.stdout
    assert "may be nonsense" in command.stderr
    assert "Traceback" in command.stderr and len(command.descendants) > 4


def test_a_tensor_that_is_missing_from_the_last_layer_is_found(keys, tmp_path):
    missing = "model.layers.4.mlp.experts.5.down_proj.weight"
    save_sharded(tmp_path / "base", {name: t for name, t in stored_in(tmp_path / "base").items() if name != missing})
    assert missing in nibble_command(*keys, status=2).stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer={ranks: 2, etp: 2}"], "cuts through the nvfp4 blocks"),
        (["model.layers=1", "model.lora.targets=[experts]"], "target experts matches no module"),
        (["sft.data=absent.jsonl"], "absent.jsonl"),
        (["plan.gpu=0.001"], "does not fit"),
    ],
)
def test_bad_input_is_found_before_any_actor_starts(keys, overrides, message):
    assert message in nibble_command(*keys, *overrides, status=2).stderr
