"""Any environment of verifiers 0.1.10, as an agent. The environment runs its own turns, tools and rubric.

`python bridge.py ENV_ID [ARGS_AS_JSON]` writes the environment's tasks to train.parquet and test.parquet.
"""

import functools
import json
import sys
from typing import Any

import verifiers
from openai import AsyncOpenAI

POLICY_MISTAKES = ("EmptyModelResponseError", "ToolParseError", "ToolCallError")


@functools.cache
def load(env_id: str, args_as_json: str = "{}") -> Any:
    return verifiers.load_environment(env_id, **json.loads(args_as_json))


async def solve(task: dict[str, Any], base_url: str, api_key: str, env_id: str, **args: Any) -> dict[str, float]:
    env = load(env_id, json.dumps(args))
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        output = await env.run_rollout(task, client, "any", env.sampling_args)
    # verifiers scores a rollout even if its sandbox or a request broke. nibble should count that one as failed.
    if (error := output["error"]) and error["error"] not in POLICY_MISTAKES:
        raise RuntimeError(error["error_chain_repr"])
    return output["metrics"] | {"reward": output["reward"]}


if __name__ == "__main__":
    load(*sys.argv[1:]).get_dataset().to_parquet("train.parquet")
    load(*sys.argv[1:]).get_eval_dataset().to_parquet("test.parquet")
