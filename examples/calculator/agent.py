"""An agent with a calculator, on OpenAI's own client. It knows nothing of nibble."""

import json
import math
import re
from typing import Any

from openai import AsyncOpenAI

SYSTEM, MAX_TURNS = "You are a helpful assistant.", 2
TOOLS: Any = [
    {
        "type": "function",
        "function": {"name": "calculator", "parameters": {"properties": {"expression": {"type": "string"}}}},
    }
]


def calculator(expression: str = "") -> str:
    if not re.fullmatch(r" *\d+( *\* *\d+)+ *", expression):
        return "Error: write it like 2 * 3"
    return str(math.prod(map(int, expression.split("*"))))


async def solve(task: dict[str, str], base_url: str, api_key: str) -> dict[str, bool]:
    messages: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task["question"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            answer = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
            messages.append(reply := answer.choices[0].message)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                assert call.type == "function"
                result = calculator(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    numbers = re.findall(r"\d+(?:[,.]\d+)*", reply.content or "")
    is_right = bool(numbers) and numbers[-1] in (task["answer"], f"{int(task['answer']):,}")
    return {"reward": is_right, "is_success": is_right, "used_calculator": len(messages) > 3}
