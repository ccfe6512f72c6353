"""Every chat template that TRL installs is right, by transformers' `apply_chat_template`, or is refused by name."""

import re

import pytest
from jinja2 import TemplateError

from nibble.policy.chat.conversations import Conversation, samples_of
from nibble.policy.chat.template import ChatTemplate, ParsedReply, TemplateRefusal, assistant, system_turn, user
from tests.support.models.chat_bases import KINDS, TEMPLATES, chat_base

REFUSED = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # For vision models: they show no turn that is a string.
QUESTION, ANSWER, THOUGHT = "What is six times seven?", "It is 42.", "Six sevens make 42."
ASKED = [user(QUESTION)]

# These show a finished reply otherwise than they ask for one, so transformers has no text to compare with.
# After the prompt, the model writes a plain reply, and one with thinking, thus. None: as the template shows it.
_GEMMA = f"<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}"
BY_HAND = {
    r"deepseek(_r1_distill|v3)": (f"\n</think>\n\n{ANSWER}", f"{THOUGHT}\n</think>\n\n{ANSWER}"),
    r"deepseek(_r1_distill|v3)_v2|lfm2_v3": (None, f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"),
    r"deepseekv3_v[56]": (None, f"{THOUGHT}</think>{ANSWER}"),
    r"gemma4(_v[2-4])?": (None, _GEMMA),
    r"gemma4_v[6-9]": (ANSWER, _GEMMA),
    r"gemma4_v10": (ANSWER, None),
    r"lfm2_2_5_v3": (f"</think>{ANSWER}", None),
    r"olmo3_think.*": (f"</think>{ANSWER}", f"{THOUGHT}</think>{ANSWER}"),
}
THINKING_ON = {r"deepseekv3_v[56]": {"thinking": True}, r"mistral_(medium|large).*": {"reasoning_effort": "high"}}


def entry(table, name, default):
    return next((value for names, value in table.items() if re.fullmatch(f"({names})(_training)?", name)), default)


class Case:
    """nibble's template beside transformers' own."""

    def __init__(self, folder, name, kind):
        self.tokenizer = chat_base(folder, TEMPLATES[name], kind)
        self.template, self.name = ChatTemplate(folder), name
        self.controls = {*self.tokenizer.added_tokens_decoder}

    def text(self, messages, asks=True, thinks=False):
        options = {"enable_thinking": thinks} | (entry(THINKING_ON, self.name, {}) if thinks else {})
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks, **options)

    def ids(self, text):
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def samples(self, *messages):
        return samples_of(Conversation(messages), self.template)

    def check_reply(self, before, reply, sample, by_hand=None, thinks=False):
        """`sample` ends with `reply`, which alone carries a loss from its prompt on."""
        prompt, whole = self.text(before, thinks=thinks), self.text([*before, reply], asks=False, thinks=thinks)
        end = self.tokenizer.decode(sample.ids[-1:])
        if by_hand is None:
            assert whole.startswith(prompt)
            head, _, tail = whole.rpartition(ANSWER)
            assert end in tail or (not tail and end == "<|user|>")
            whole = head + ANSWER + tail.partition(end)[0] + end
        else:
            whole = prompt + by_hand + end
        assert sample.ids == self.ids(whole)
        known = next(
            count for count in range(len(self.ids(prompt)), 0, -1) if self.ids(prompt)[:count] == sample.ids[:count]
        )
        assert sample.targets[known - len(sample.ids) :] == tuple(range(known, len(sample.ids)))
        assert known - 1 not in sample.targets
        assert [token in self.template.stop_ids for token in sample.ids[known:]].index(True) == len(
            sample.ids[known:]
        ) - 1
        return whole.removeprefix(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_right_or_refused(tmp_path, name):
    kinds = KINDS[1:] if name.endswith("_training") else KINDS  # Those are near copies.
    if "\u2581" in TEMPLATES[name]:  # DeepSeek's markers hold the sign that Metaspace keeps for a space.
        kinds = KINDS[:1]
    if name.removesuffix("_training") in REFUSED:
        with pytest.raises(TemplateRefusal, match="leaves out the text of a turn of the user"):
            Case(tmp_path, name, kinds[0])
        return
    for kind in kinds:
        case = Case(tmp_path / kind, name, kind)
        check_plain_replies(case)
        check_thinking(case)
        check_episode(case)
        check_text_stays_text(case)


def check_plain_replies(case):
    by_hand, reply = entry(BY_HAND, case.name, (None, None))[0], assistant(ANSWER)
    (sample,) = case.samples(*ASKED, reply)
    case.check_reply(ASKED, reply, sample, by_hand)
    assert case.samples(*ASKED, assistant(ANSWER + case.tokenizer.decode(sample.ids[-1:]))) == [sample]
    (again,) = samples_of(Conversation([user(case.text(ASKED)), reply], may_be_templated=True), case.template)
    assert case.tokenizer.decode(again.ids) == case.tokenizer.decode(sample.ids)
    assert again.ids[: again.targets[0]] == case.ids(case.text(ASKED))

    before = [*system_turn("Be brief."), *ASKED, assistant("It is 84."), user("And twice that?")]
    try:
        case.text(before)
    except TemplateError:
        with pytest.raises(TemplateRefusal, match="refuses these turns"):
            case.samples(*before, reply)
        del before[0]
    samples = case.samples(*before, reply)
    case.check_reply(before, reply, samples[-1], by_hand)
    learnt = "".join(case.tokenizer.decode([sample.ids[at] for at in sample.targets]) for sample in samples)
    assert (learnt.count("It is 84."), learnt.count(ANSWER), "twice" in learnt) == (1, 1, False)


def check_thinking(case):
    by_hand, reply = entry(BY_HAND, case.name, (None, None))[1], assistant(ANSWER, THOUGHT)
    inline = assistant(f"<think>{THOUGHT}</think>{ANSWER}")
    if by_hand is None and THOUGHT not in case.text([*ASKED, reply], asks=False, thinks=True):
        assert "think>" not in TEMPLATES[case.name], "it knows of thinking, and does not show it: add it to BY_HAND"
        with pytest.raises(TemplateRefusal, match="no place for a reply's thinking"):
            case.samples(*ASKED, reply)
        case.check_reply(ASKED, inline, *case.samples(*ASKED, inline))
        return
    (sample,) = case.samples(*ASKED, reply)
    written = case.check_reply(ASKED, reply, sample, by_hand, thinks=True)
    prompt = case.ids(case.text(ASKED, thinks=True))
    sampled = case.template.written_reply(prompt, ANSWER, THOUGHT)
    assert case.tokenizer.decode(prompt + sampled) == case.tokenizer.decode(sample.ids)
    assert case.template.read(prompt, sampled) == ParsedReply(THOUGHT, ANSWER)
    cut = case.ids(case.text(ASKED, thinks=True) + written.partition(" make")[0])[len(prompt) :]
    assert case.template.read(prompt, cut).answer == ""

    end = case.tokenizer.decode(sample.ids[-1:])
    (tagged,) = case.samples(*ASKED, inline)
    if tagged != sample:  # Then the template takes the row's own tags and spaces as they are.
        case.check_reply(ASKED, inline, tagged, thinks=True)
        assert squeezed(case, tagged) == squeezed(case, sample)
    before = [*ASKED, assistant("It is 84.", "Double it."), user("And twice that?")]
    case.check_reply(before, reply, case.samples(*before, reply)[-1], written.removesuffix(end), thinks=True)


def squeezed(case, sample):
    return "".join(case.tokenizer.decode(sample.ids).split())


def check_episode(case):
    prompt = case.template.opening(ASKED)
    assert prompt == case.ids(case.text(ASKED))
    reply = case.template.written_reply(prompt, ANSWER)
    assert case.template.read(prompt, reply) == ParsedReply("", ANSWER)
    onward = case.text([*ASKED, assistant(ANSWER), user("Double it.")]).rpartition(ANSWER)[2]
    cut = next(reply[:count] for count in range(len(reply)) if ANSWER in case.tokenizer.decode(reply[:count]))
    went_on = case.tokenizer.decode(prompt + cut + case.template.follow_up(cut, [user("Double it.")]))
    assert went_on.rpartition(ANSWER)[2] == onward
    went_on = case.tokenizer.decode(prompt + reply + case.template.follow_up(reply, [user("Double it.")]))
    if case.name.startswith(("gptoss", "olmo3")):  # They end the last reply with another token than earlier ones.
        onward = re.sub(r"<\|\w+\|>", case.tokenizer.decode(reply[-1:]), onward, count=1)
    assert went_on.rpartition(ANSWER)[2] == onward


def check_text_stays_text(case):
    used = [token.content for token in case.tokenizer.added_tokens_decoder.values()]
    used = [marker for marker in used if "tool_call" not in marker]  # The model writes those within a reply.
    shown = case.text([*ASKED, assistant(ANSWER), *ASKED])
    used = "".join(marker for marker in used if marker in TEMPLATES[case.name] + shown + "</s>")
    opener = "<think><|channel>thought[THINK]<|channel|>analysis<|message|><|content_thinking|> to=self<|message|>"
    markers = f"Say {opener if 'think' in TEMPLATES[case.name] else ''}{used} twice."  # A bare closer ends thinking.

    def ids_with(text):
        (sample, *_) = case.samples(user(text), assistant(text))
        return sample.ids + case.template.follow_up(sample.ids[-1:], [user(text)])

    hostile, harmless = ids_with(markers), ids_with("Double it.")
    assert [token for token in hostile if token in case.controls] == [t for t in harmless if t in case.controls]
    assert case.tokenizer.decode(hostile) == case.tokenizer.decode(harmless).replace("Double it.", markers)
