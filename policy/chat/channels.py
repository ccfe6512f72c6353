"""gpt-oss's reply is a run of messages on channels: `analysis` to think, `commentary` to call, `final` to answer."""

import re
from itertools import pairwise

from nibble.core.messages import Ids
from nibble.core.turns import Message, assistant
from nibble.policy.chat.codec import Codec

_START, _BODY, _END = "<|start|>", "<|message|>", "<|end|>"
_REPLY = f"{_START}assistant"
_FINAL = f"<|channel|>final{_BODY}"
_ASIDE = re.compile(rf"{re.escape(_REPLY)}<\|channel\|>(?:analysis|commentary)\s*{re.escape(_BODY)}")


def has_channels(source: str, codec: Codec) -> bool:
    return _FINAL in source and {_START, _BODY, _END} <= codec.markers.keys()


def read_channels(text: str, has_tools: bool) -> tuple[str, str]:
    """The thinking and the answer. Calls stay in the answer as written, after any words that announce them."""
    if not text.lstrip().startswith(("<|channel|>", "to=")):
        return "", text
    messages = [message.partition(_BODY) for message in text.split(_END + _REPLY)]
    is_calling = has_tools and any("to=" in header for header, _, _ in messages)
    thoughts, answer = [], ""
    for header, opener, body in messages:
        channel = "".join(re.findall(r"<\|channel\|>(\w+)", header)[:1])
        if is_calling and "to=" in header:
            answer += _END + _REPLY + header + opener + body if answer else header + opener + body
        elif "to=" not in header and (channel == "final" or (is_calling and channel == "commentary")):
            answer += body.partition(_END)[0]
        else:
            thoughts.append(body.strip())
    return "\n\n".join(filter(None, thoughts)), answer


def with_one_text(message: Message) -> Message:
    """The model may both think and speak before a call. The template shows either as analysis, and refuses both."""
    texts = message.get("reasoning_content", ""), message["content"]
    return (
        assistant("", "\n\n".join(texts), message["tool_calls"])
        if all(texts) and message.get("tool_calls")
        else message
    )


def as_history(ids: Ids, codec: Codec) -> Ids:
    """What the template keeps of a conversation once its last reply is over. That reply comes and goes unclosed."""
    start, body = codec.markers[_START], codec.markers[_BODY]
    edges = sorted({0, len(ids), *(at for at, token in enumerate(ids) if token == start)})
    kept: list[int] = []
    for first, last in pairwise(edges):
        message = ids[first:last]
        header = codec.decode(message[: message.index(body) + 1]) if body in message else ""
        if not _ASIDE.fullmatch(header):
            kept += message
        elif last == len(ids):  # It was cut off before it had an answer.
            kept += codec.encode(_REPLY + _FINAL)
    return tuple(kept[:-1] if kept[-1] == codec.markers[_END] else kept)
