"""Chat templates, system prompts and end tokens. The expected ids are transformers' own."""

import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from nibble.core.errors import InputError
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate, assistant, user
from nibble.policy.settings import TARGETS
from nibble.rl.data.sft_data import read_sft_data
from nibble.rollout.fleet.worker import RolloutWorker
from nibble.rollout.play.groups import group_seeds
from nibble.rollout.play.runner import EpisodeRunner
from nibble.rollout.settings import EnvSettings, RolloutSettings
from tests.support.builders import edit_json, make_trainer, model_settings, tiny_glm
from tests.support.models.stock_models import make_stock
from tests.support.toy_envs import env_id

# Like GLM's and Qwen's: the next role ends a reply, and the thinking of earlier turns is taken out.
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}"
    "<assistant><think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
)
CLOSED = "{% for m in messages %}[{{ m.role }}]{{ m.content }} <stop>;{% endfor %}[assistant]"
RULED = EnvSettings(id=env_id("Ruled"))


def base_with(tmp_path, template):
    base = shutil.copytree(tiny_glm(), tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>", "<stop>"]})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(base)
    return base, tokenizer


@pytest.mark.parametrize(("options", "ending"), [({}, "<think></think>"), ({"enable_thinking": True}, "<think>")])
def test_thinking_is_off_unless_it_is_asked_for(tmp_path, options, ending):
    base, tokenizer = base_with(tmp_path, THINKING)
    prompt = ChatTemplate(base, ChatSettings(options=options)).opening([user("Hi")])
    assert tokenizer.decode(prompt) == f"<user>Hi<assistant>{ending}"


def test_an_earlier_reply_stays_as_sampled_where_the_template_would_rewrite_it(tmp_path):
    base, tokenizer = base_with(tmp_path, THINKING)
    template = ChatTemplate(base, ChatSettings(options={"enable_thinking": True}))
    reply = template.written_reply((), "hmm</think>run")
    ids = template.opening([user("Hi")]) + reply + template.follow_up(reply, [user("Go")])
    assert tokenizer.decode(ids) == "<user>Hi<assistant><think>hmm</think>run<user>Go<assistant><think>"


def test_a_system_turn_after_a_reply_keeps_its_role(tmp_path):
    base, tokenizer = base_with(tmp_path, THINKING)
    template = ChatTemplate(base)
    ids = template.follow_up(template.written_reply((), "run"), [{"role": "system", "content": "Stop."}, user("Go")])
    assert tokenizer.decode(ids).startswith("<system>Stop.<user>Go")


def test_every_end_token_stops_a_reply_and_the_templates_own_appears_once(tmp_path):
    base, tokenizer = base_with(tmp_path, CLOSED)
    edit_json(base / "config.json", eos_token_id=[7, 8])
    (base / "generation_config.json").write_text('{"eos_token_id": 9}')
    template, stop = ChatTemplate(base), tokenizer.convert_tokens_to_ids("<stop>")
    assert template.stop_ids == {tokenizer.eos_token_id, 7, 8, 9, stop}
    assert tokenizer.decode(template.follow_up((5, stop), [user("Go")])) == ";[user]Go <stop>;[assistant]"
    assert tokenizer.decode(template.follow_up((5, 6), [user("Go")])) == " <stop>;[user]Go <stop>;[assistant]"


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (THINKING, {"enable_thinkng": True}, "no chat template that reads enable_thinkng"),
        (THINKING, {"add_generation_prompt": False}, "for nibble to set"),
        (None, {"enable_thinking": True}, "no chat template that reads enable_thinking"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, template, options, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(base_with(tmp_path, template)[0], ChatSettings(options=options))


@pytest.mark.parametrize("history", [0, 1, "all"])
def test_every_prompt_begins_with_the_recipes_system_prompt_and_then_the_environments(tmp_path, history):
    base, tokenizer = base_with(tmp_path, CLOSED)
    template, settings = ChatTemplate(base, ChatSettings(system="Be brief.")), RolloutSettings(history=history)
    (episode,) = EpisodeRunner(RULED, template, settings, None).demonstrate(group_seeds(1, 0))
    for text in (tokenizer.decode(sample.ids) for sample in episode.samples()):
        assert text.startswith("[system]Be brief.\n\nSay it back. <stop>;[user]") and text.count("[system]") == 1
    assert episode.labels == {"note": "text"}


def test_an_sft_row_gets_the_system_prompt_unless_it_has_its_own(tmp_path):
    base, tokenizer = base_with(tmp_path, CLOSED)
    (path := tmp_path / "data.jsonl").write_text(
        '{"prompt": "a", "completion": "b"}\n{"messages": [{"role": "system", "content": "Own"}, '
        '{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
    )
    rows = read_sft_data(path, base, 100, ChatSettings(system="Ours")).training
    expected = [f"[system]{system} <stop>;[user]a <stop>;[assistant]b <stop>" for system in ("Ours", "Own")]
    assert [tokenizer.decode(row.ids) for row in rows] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_with_a_real_tokenizer_the_trainer_sees_the_engines_ids_and_mask(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    download = f"from nibble.policy.base.source import find_tokenizer; print(find_tokenizer({name!r}))"
    tokenizer = AutoTokenizer.from_pretrained(
        subprocess.check_output([sys.executable, "-c", download], text=True).strip()
    )
    end = tokenizer.eos_token_id
    stock = make_stock("llama", vocab_size=len(tokenizer), eos_token_id=end)
    stock.lm_head.weight.data[end] *= 10  # So that some replies end by themselves.
    stock.save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)

    model = model_settings(base, quant="none")
    trainer = make_trainer(model)
    trainer.load_canary(TARGETS)
    worker = RolloutWorker(model, RULED, RolloutSettings(history="all", max_tokens=6), chat=ChatSettings(system="Hi."))
    worker.receive(trainer.describe_adapter("v1"), trainer.adapter_shards())
    calls, generate = {}, worker.engine.advance

    def watched(requests, *rest):
        replies = generate(requests, *rest)
        calls.update(zip((request.prompt for request in requests), replies, strict=True))
        return replies

    monkeypatch.setattr(worker.engine, "advance", watched)
    turns = []
    for seeds in group_seeds(12, "chat"):
        calls.clear()
        (episode,) = worker.play([seeds], "v1")
        (sample,) = episode.samples()
        assert len(calls) == 3
        assert all(sample.ids[: len(prompt + reply.ids)] == prompt + reply.ids for prompt, reply in calls.items())
        assert list(sample.targets) == [
            len(prompt) + at for prompt, reply in calls.items() for at in range(len(reply.ids))
        ]
        sampled = torch.tensor([logprob for reply in calls.values() for logprob in reply.logprobs])
        torch.testing.assert_close(trainer.logprobs([sample]), sampled, atol=1e-4, rtol=0)

        messages = [{"role": "system", "content": "Hi.\n\nSay it back."}]
        for turn, prompt in zip(episode.turns, calls, strict=True):
            messages.append(user(turn.observation))
            assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            messages.append(assistant(turn.action))
        turns += episode.turns[:-1]
    assert {turn.reply.truncated for turn in turns} == {False, True}
    assert any(turn.reply.truncated and tuple(tokenizer.encode(turn.action)) != turn.reply.ids for turn in turns)
