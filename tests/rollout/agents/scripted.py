"""A policy that says what a test has written, under a real template."""

from nibble.core.turns import assistant, tool_call
from nibble.policy.chat.settings import ChatSettings
from nibble.policy.chat.template import ChatTemplate
from nibble.rollout.engines.interface import Reply
from tests.support.models.chat_bases import TEMPLATES, chat_base

TIMES = {
    "type": "function",
    "function": {
        "name": "times",
        "description": "Multiply.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}


def calling(*pairs, text="", thinking=""):
    return assistant(text, thinking, [tool_call("times", {"a": a, "b": b}) for a, b in pairs])


class Scripted:
    """`script` is a list of replies, or a function from the prompt's text to one. A string is said as it stands."""

    def __init__(self, folder, name="qwen3", script=(), **chat):
        self.tokenizer = chat_base(folder, TEMPLATES[name])
        self.template = ChatTemplate(folder, ChatSettings(**chat))
        self.script, self.requests, self.batches, self._rest = script, [], [], {}

    def __call__(self, requests):
        self.batches.append(len(requests))
        return [self.reply(request) for request in requests]

    def reply(self, request):
        self.requests.append(request)
        ids = self._rest.pop(request.prompt, None) or self._ids(request.prompt)
        said, rest = ids[: request.max_tokens], ids[request.max_tokens :]
        if rest:
            self._rest[request.prompt + said] = rest
        return Reply(said, (-1.0,) * len(said), bool(rest))

    def _ids(self, prompt):
        said = self.script(self.tokenizer.decode(prompt)) if callable(self.script) else self.script.pop(0)
        if isinstance(said, str):
            return (*self.tokenizer.encode(said, add_special_tokens=False), *self.template.end)
        return self.template.with_tools([TIMES]).written_message(prompt, said)


def trained_ids(samples):
    return sorted(sample.ids[at] for sample in samples for at in sample.targets)


def sampled_ids(turns):
    return sorted(token for turn in turns for token in turn.reply.ids)
