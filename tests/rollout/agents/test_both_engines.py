"""A real client and a real framework against both engines, under the real templates of three families.

A small model is first taught, by plain torch, to call the tool under each of them.
"""

import json
import os
import random
import re
import shutil
from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from transformers import LlamaConfig, LlamaForCausalLM

from nibble.core.turns import assistant
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply, Sampling
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.play.agents.runner import AgentRunner
from nibble.rollout.play.episodes import EpisodeSeeds
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.rollout.agents.scripted import TIMES, calling, sampled_ids, trained_ids
from tests.support.builders import make_trainer, model_settings
from tests.support.models.chat_bases import TEMPLATES, chat_base

pytestmark = pytest.mark.slow

GRANITE, BUDGET = "ibm-granite/granite-3.1-1b-a400m-instruct", 2048
SEEDS = [EpisodeSeeds(0, number) for number in range(3)]


def granite_template():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        with open(hf_hub_download(GRANITE, "tokenizer_config.json")) as file:
            return json.load(file)["chat_template"]


def teaching(template):
    """Two calls at once, and then an answer."""

    def reply(request):
        has_results = re.search(r"\b72\b", template.codec.decode(request.prompt))
        said = assistant("It is 42.") if has_results else calling((6, 7), (8, 9))
        ids = template.with_tools([TIMES]).written_message(request.prompt, said)
        return Reply(ids, (0.0,) * len(ids), False)

    return lambda requests: list(map(reply, requests))


def teach(folder, vocabulary, samples):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, eos_token_id=1, max_position_embeddings=4096, **sizes))
    optimizer, draw, steps = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98)), random.Random(0), 600
    for step in range(steps):
        sample = draw.choice(samples)
        ids, targets = torch.tensor(sample.ids), torch.tensor(sample.targets)
        torch.nn.functional.cross_entropy(
            model(ids[None], logits_to_keep=targets - 1).logits[0], ids[targets]
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 20, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The model, and a runner for each template and agent."""
    root, settings, pools, runners = tmp_path_factory.mktemp("taught"), RolloutSettings(max_tokens=200), {}, {}
    sources = {"GLM-5.2": TEMPLATES["glm5_2"], "Qwen3": TEMPLATES["qwen3"], "Granite": granite_template()}
    tokenizer = chat_base(base := root / "base", "".join(sources.values()))
    (data := root / "tasks.jsonl").write_text(json.dumps({"question": "Six times seven?", "answer": "42"}) + "\n")
    with ExitStack() as stack:
        for name, source in sources.items():
            shutil.copytree(base, root / name)
            (root / name / "chat_template.jinja").write_text(source)
            template = ChatTemplate(root / name)
            for agent in ("on_the_client", "on_the_framework"):
                env = EnvSettings(agent=f"tests.rollout.agents.clients:{agent}", args={"data": os.fspath(data)})
                runner = stack.enter_context(closing(AgentRunner(env, template, settings, BUDGET, pools)))
                runners[name, agent] = runner, template
        shown = [runner.play(SEEDS[:1], teaching(template))[0] for runner, template in runners.values()]
        assert [(episode.failure, episode.branches, episode.reward) for episode in shown] == [(None, 1, 1)] * 6
        teach(base, len(tokenizer), [episode.samples()[0] for episode in shown])
        yield model_settings(base, dtype="fp32", device="cpu"), runners


@pytest.mark.parametrize("kind", ["embedded", "sglang"])
def test_agents_call_tools_and_the_trainer_agrees_with_the_engine_across_their_turns(taught, kind):
    model, runners = taught
    trainer, settings = make_trainer(model), RolloutSettings(engine=kind, max_tokens=200)
    trainer.load_canary(model.lora.targets, None, 0.02)
    with closing(make_engine(model, settings, ServerSetup(), BUDGET)) as engine:
        engine.load_adapter("v1", trainer.adapter_shards())
        for case, (runner, template) in runners.items():
            runner._settings = settings
            generate = partial(engine.generate, sampling=Sampling(1.0, 200, template.stop_ids), adapter="v1")
            episodes = [episode for episode in runner.play(SEEDS, generate) if not episode.failure]
            assert any(episode.info == {"calls": 2} and episode.reward == 1 for episode in episodes), case
            for episode in episodes:
                (sample,) = episode.samples()
                assert trained_ids([sample]) == sampled_ids(episode.turns)
                gap = trainer.logprobs([sample]) - torch.tensor(sample.engine_logprobs)
                assert gap.abs().max() < 1e-3, case
                # These replies are nearly certain, so the tools' results, which are not, show more.
                scores = engine.score(sample.ids, "v1", first := sample.targets[0])
                whole = type(sample)(sample.ids, tuple(range(first, len(sample.ids))))
                assert (trainer.logprobs([whole]) - torch.tensor(scores)).abs().max() < 1e-3, case
