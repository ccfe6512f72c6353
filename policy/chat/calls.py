"""How a chat template frames tool calls and their results. It is learnt by rendering calls that hold only marks."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from nibble.core.messages import Ids
from nibble.core.turns import Message, assistant, tool_call, tool_result
from nibble.policy.chat.call_ids import KIMI, id_form
from nibble.policy.chat.call_syntax import GRANITE_MARKER
from nibble.policy.chat.codec import Codec
from nibble.policy.chat.rendering import TOOL_MARK, Renderer, TemplateRefusal, made_up_id

_VALUE, _RESULT = "NIBBLE0VALUE0MARK", "NIBBLE0RESULT0MARK"
_LLAMA_END = "<|eom_id|>"  # Llama 3 may end any call so, though its template writes that only for built-in tools.


class CallFormat:
    """`reply_ends` end a reply that makes no call. `is_closed` says that the template writes one after such a reply."""

    def __init__(self, renderer: Renderer, codec: Codec, reply_ends: Sequence[str], is_closed: bool) -> None:
        self._renderer, self._codec = renderer, codec
        self._ids = id_form(renderer.source)
        call = tool_call(TOOL_MARK, {"text": _VALUE}, made_up_id(0))
        for self._form in ("objects", "strings", *(["content"] if GRANITE_MARKER in renderer.source else [])):
            last = self._after_value([call])
            if last is not None:
                break
        self.is_shown = last is not None
        onward = self._after_value([call], tool_result(_RESULT, TOOL_MARK, made_up_id(0))) or ""
        last, onward = last or "", onward.partition(_RESULT)[0]

        markers = codec.markers_in(last)[::-1] if is_closed else codec.markers_in(onward.removeprefix(last))
        end = next(iter([marker for marker in reply_ends if is_closed and marker in markers] + markers), "")
        body = last.rpartition(end)[0] if end and is_closed else last
        self.tail = last.removeprefix(body)
        """What the template writes after a last reply that makes calls, from its end token on."""
        self._rest_of_call = body.rstrip()
        onward = onward.removeprefix(self._rest_of_call)
        closer, *opener = codec.markers_in(onward) or [""]
        self.closing_in_history = onward.partition(closer)[0] + closer if closer else ""
        rest = onward.removeprefix(self.closing_in_history).lstrip()
        self.opens_results = end not in reply_ends and not (is_closed and rest.startswith(tuple(opener)))
        """The end token also begins the tool's turn, as GLM's does, so no other can stand in for it."""
        others = [_LLAMA_END] if _LLAMA_END in renderer.source else []
        self.ends = tuple(marker for marker in (end, *others) if marker in codec.markers)
        """The control tokens that end a reply with calls. A written one gets the first."""
        self._takes_several = self._after_value([tool_call(TOOL_MARK, {}, made_up_id(1)), call]) is not None

    def added(self, reply: Message, calls: Sequence[dict[str, Any]]) -> Message:
        """A shielded reply with these calls, as the template must be given it."""
        if calls and not self.is_shown:
            raise TemplateRefusal(
                "the model's chat template leaves out a reply's tool_calls: "
                "write them into its content, or set chat.template to one that shows them"
            )
        return self._with_calls(reply, calls) if calls else reply

    def with_ids(self, messages: Sequence[Message]) -> list[Message]:
        """Written turns, whose calls and results have ids of the model's own form."""
        return self._ids.given_to(messages) if self._ids else list(messages)

    def unshielded(self, content: str) -> str:
        """A reply's content, which for Granite 3 is the place of calls, and may come with them written in."""
        shielded = self._codec.shield(GRANITE_MARKER)
        is_call = self._form == "content" and content.startswith(shielded)
        return GRANITE_MARKER + content.removeprefix(shielded) if is_call else content

    def check_count(self, calls: Sequence[dict[str, Any]]) -> None:
        if len(calls) > 1 and not self._takes_several:
            raise TemplateRefusal("the model's chat template takes one tool call a reply: give each a reply of its own")

    def stand_ins(self, reply: Ids, calls: Sequence[dict[str, Any]], messages: Sequence[Message]) -> list[Message]:
        """A stand-in for `reply` that ends with a mark, and `messages`. Each result has a call, read or not."""
        results = list(takewhile(lambda message: message["role"] == "tool", messages))
        made = []
        for at in range(max(len(calls), len(results))):
            call, result = (items[at] if at < len(items) else {} for items in (calls, results))
            name = call["function"]["name"] if call else result.get("name", "unknown")
            made.append(tool_call(name, {}, call.get("id") or result.get("tool_call_id") or made_up_id(at)))
        names = {call["id"]: call["function"]["name"] for call in made}
        own_ids = dict(zip(names, self._ids_in(reply, made), strict=False))
        for at, result in enumerate(results):
            call_id = result["tool_call_id"] if result.get("tool_call_id") in names else made[at]["id"]
            named = {} if self._ids is KIMI else {"name": names[call_id]}  # Kimi shows a name in place of the role.
            results[at] = named | result | {"tool_call_id": own_ids[call_id]}
        made = made if self._takes_several else made[:1]
        made[-1]["function"]["arguments"] = {"text": _VALUE}
        if self._ids and self._ids.sampled:  # It may come after the mark, where the text must be the probe's.
            made[-1]["id"] = made_up_id(0)
        return [assistant("", calls=made), *results, *messages[len(results) :]]

    def after_stand_in(self, text: str) -> str:
        return text.partition(_VALUE)[2].removeprefix(self._rest_of_call)

    def _ids_in(self, reply: Ids, calls: Sequence[dict[str, Any]]) -> list[str]:
        """A result must bear the id that the model wrote, whichever one its caller knows the call by."""
        pattern = self._ids and self._ids.sampled
        written = re.findall(pattern, self._codec.decode(reply)) if pattern else []
        if len(written) >= len(calls):
            return written[-len(calls) :]
        return [call["id"] for call in self.with_ids([assistant("", calls=calls)])[0]["tool_calls"]]

    def _with_calls(self, reply: Message, calls: Sequence[dict[str, Any]]) -> Message:
        calls = self._codec.shield(self.with_ids([assistant("", calls=calls)])[0]["tool_calls"])
        if self._form == "content":
            functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
            return reply | {"content": reply["content"] + GRANITE_MARKER + json.dumps(functions, ensure_ascii=False)}
        if self._form == "strings":
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return reply | {"tool_calls": calls}

    def _after_value(self, calls: Sequence[dict[str, Any]], *results: Message) -> str | None:
        turns = [*self._renderer.start, self._with_calls(assistant(""), calls), *results]
        before, is_shown, after = self._renderer.attempt(turns, asks=bool(results)).partition(_VALUE)
        return after if is_shown and not before.endswith("{'text': '") else None  # That is Python's repr, and no JSON.
