"""Agents as their authors would write them, on the real client and a real framework."""

import asyncio
import json
import os
import time

import openai

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "times",
            "description": "Multiply.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
        },
    }
]


def on_the_client(task, base_url, api_key):
    """It streams, respaces the arguments, and drops the reasoning."""
    client, messages, results = openai.OpenAI(base_url=base_url, api_key=api_key), [], []
    messages.append({"role": "user", "content": task["question"]})
    for _ in range(4):
        with client.chat.completions.stream(model="gpt-5", messages=messages, tools=TOOLS, temperature=0.2) as stream:
            said = stream.get_final_completion().choices[0].message
        if not said.tool_calls:
            break
        messages.append(reply := {"role": "assistant", "content": said.content, "tool_calls": []})
        for call in said.tool_calls:
            arguments = json.loads(call.function.arguments)
            function = {"name": call.function.name, "arguments": json.dumps(arguments, indent=2)}
            reply["tool_calls"].append({"id": call.id, "type": "function", "function": function})
            results.append(arguments["a"] * arguments["b"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(results[-1])})
    return {"reward": float(task["answer"] in (said.content or "")), "calls": len(results)}


async def on_the_framework(task, base_url, api_key):
    import agents

    agents.set_tracing_disabled(True)
    results = []

    @agents.function_tool
    def times(a: int, b: int) -> int:
        """Multiply."""
        results.append(a * b)
        return a * b

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("gpt-5", client)
        result = await agents.Runner.run(agents.Agent("sums", tools=[times], model=model), task["question"])
    return {"reward": float(task["answer"] in result.final_output), "calls": len(results)}


async def as_the_task_says(task, base_url, api_key, pay=1.0):
    client, messages = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": "Go."}]

    async def ask(**keys):
        return (await client.chat.completions.create(model="any", messages=messages, **keys)).choices[0].message

    async with client:
        if task["does"] != "nothing":
            said = await ask()
        while task["does"] == "talk for ever":
            messages += [said.model_dump(), {"role": "user", "content": "More."}]
            said = await ask()
        if task["does"] == "raise":
            raise ValueError("the agent broke")
        if task["does"] == "hang":
            await asyncio.sleep(60)
        if task["does"] == "branch":
            opening = [*messages, said.model_dump()]
            for follow_up in ("Left.", "Right."):
                messages = [*opening, {"role": "user", "content": follow_up}]
                await ask(stop=list("aeiou0123456789"))
            messages = [{"role": "user", "content": "Sum it up."}]
            await ask(max_tokens=3)
    return {"nan": float("nan"), "text": "good"}.get(task["does"], {"reward": pay, "process": os.getpid()})


def patient(task, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, timeout=1.8)
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Go."}])
    time.sleep(0.1)
    return 1


async def with_a_global_key(task, base_url, api_key):
    os.environ["OPENAI_API_KEY"], messages = api_key, [{"role": "user", "content": "Go."}]
    for _ in range(2):
        async with openai.AsyncOpenAI(base_url=base_url) as client:
            said = (await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)).choices[0]
        messages += [said.message, {"role": "tool", "content": "42"}]
    return 1
