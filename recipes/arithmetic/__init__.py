"""The task of `granite-moe-arithmetic`: sums of two numbers of two digits."""


def reward(reply: str, answer: str) -> dict[str, bool]:
    is_answer = reply.strip().removesuffix(".") == answer
    return {"reward": is_answer, "is_success": is_answer}
