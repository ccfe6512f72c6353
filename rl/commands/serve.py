"""`nibble serve` and `nibble chat`: a checkpoint on an engine in this process, for a user to try."""

import functools
import itertools
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from nibble.core.errors import InputError
from nibble.core.progress import log
from nibble.core.seeds import derive_seed
from nibble.core.turns import Message, user, with_system
from nibble.core.user.callers import InProcess
from nibble.envs.prompts.env import MAX_TURNS
from nibble.envs.prompts.tools import Tools, tool_names
from nibble.policy.base.source import find_tokenizer
from nibble.policy.chat.template import ChatTemplate
from nibble.rl.cluster.process import prepare_model_process
from nibble.rl.commands.check import check_engine
from nibble.rl.commands.evaluate import job_with
from nibble.rl.recipe.job import Job
from nibble.rl.recipe.schema import Recipe
from nibble.rollout.engines.interface import Engine, Generate, Pausable
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.request_queue import RequestQueue
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.play.agents.conversation import Answer, Conversation
from nibble.rollout.play.agents.endpoint import Endpoint, IgnoredKeys
from nibble.rollout.play.agents.openai_forms import ChatRequest
from nibble.rollout.play.dialogue import Dialogue, LimitReached, Terms
from nibble.rollout.play.stop_strings import sample_until

KEY_VARIABLE = "NIBBLE_API_KEY"
_COLDEST = 1e-6  # A lower temperature is greedy. Dividing by it could overflow, and that would end the server.


class _Policy:
    def __init__(self, job: Job, template: ChatTemplate, engine: Engine) -> None:
        self._recipe, self.template, self._engine = job.recipe, template, engine
        self._adapter = str(job.model.adapter) if job.model.adapter else None
        self._dialogues = itertools.count()
        self.generate_at = functools.lru_cache(maxsize=64)(self._generate_at)  # Equal ones share a batch.

    def dialogue(self, max_tokens: int | None = None) -> Dialogue:
        rollout, seed = self._recipe.rollout, derive_seed(self._recipe.seed, "serve", next(self._dialogues))
        settings = rollout.changed(max_tokens=max_tokens or rollout.max_tokens, max_episode_tokens=None, overlong=None)
        return Dialogue(self.template, settings, self._recipe.trainer.token_budget, seed)

    def _generate_at(self, temperature: float | None) -> Generate:
        sampling = self._recipe.rollout.sampling(self.template.stop_ids)
        if temperature is not None:
            sampling = replace(sampling, temperature=temperature if temperature >= _COLDEST else 0)
        return Pausable(partial(self._engine.advance, sampling=sampling, adapter=self._adapter))


def serve(typed: Recipe, checkpoint: str | None, port: int) -> None:
    """Until it is interrupted."""
    job, ignored = _job(typed, checkpoint), IgnoredKeys(honoured=frozenset({"temperature"}))
    key = os.environ.get(KEY_VARIABLE) or f"nibble-{secrets.token_urlsafe(24)}"
    with closing(Endpoint(port)) as endpoint, _loaded(job) as policy:  # A port that is taken shows before the load.
        queue = RequestQueue(job.recipe.rollout.kind.batches_continuously)

        def accept(request: ChatRequest) -> Answer:
            ignored.note(request)
            ask = partial(queue.ask, generate=policy.generate_at(request.temperature))
            return Conversation(policy.dialogue(request.terms.max_tokens), policy.template.system, ask).accept(request)

        with endpoint.admitting(key, accept):
            shown = f"${KEY_VARIABLE}" if os.environ.get(KEY_VARIABLE) else key
            print(f"OPENAI_BASE_URL={endpoint.url}\nOPENAI_API_KEY={shown}", flush=True)
            log.info("serving. Ctrl-C ends it")
            queue.serve()


def chat(typed: Recipe, checkpoint: str | None) -> None:
    """A line of stdin is a turn. The tools of `nibble/Prompts-v0` run in this process."""
    job, caller = _job(typed, checkpoint), InProcess()
    args = job.recipe.env.args if job.recipe.env and "nibble/Prompts-" in job.recipe.env.id else {}
    tools, most = Tools(tool_names(args.get("tools")), os.getcwd()), args.get("max_turns", MAX_TURNS)
    terms = Terms(tools.schemas(caller))
    with _loaded(job) as policy:
        log.info("type a message. /new begins another conversation, and Ctrl-D ends")
        dialogue = policy.dialogue()
        for line in _lines():
            if line == "/new":
                dialogue = policy.dialogue()
                continue
            messages = [user(line)]
            try:
                for _ in range(most):
                    said = _reply(policy, dialogue, messages, terms)
                    if not (messages := [tools.answer(call, caller)[0] for call in said.get("tool_calls", ())]):
                        break
                    for call, result in zip(said["tool_calls"], messages, strict=True):
                        log.info(f"{result['name']}({call['function']['arguments']}) gave {result['content']}")
            except LimitReached as limit:
                log.warning(f"there is no room for a reply ({limit}), so a new conversation begins")
                dialogue = policy.dialogue()


def _reply(policy: _Policy, dialogue: Dialogue, messages: list[Message], terms: Terms) -> Message:
    if dialogue.turns:
        question = dialogue.extend(len(dialogue.turns) - 1, messages, terms)
    else:
        question = dialogue.open(with_system(policy.template.system, messages), terms)
    while True:
        generate, requests, tests = policy.generate_at(None), [question.request], [dialogue.stop_test(question)]
        (reply,) = sample_until(generate, requests, tests) if dialogue.has_stops else generate(requests)
        at = dialogue.record(question, reply)
        if (correction := dialogue.correction(at, terms)) is None:
            break
        question = correction
    if (turn := dialogue.turns[at]).thinking:
        log.info(f"thinking: {turn.thinking}")
    if turn.action or not turn.calls:
        print(turn.action, flush=True)
    if turn.reply.truncated:
        log.info("the reply was cut at rollout.max_tokens")
    return turn.said


def _lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _job(typed: Recipe, checkpoint: str | None) -> Job:
    prepare_model_process(use_gpu=typed.model.device != "cpu")
    return job_with(typed, checkpoint)


@contextmanager
def _loaded(job: Job) -> Iterator[_Policy]:
    from nibble.policy.devices import model_device

    recipe, model = job.recipe, job.model.changed(device=model_device().type)
    if job.model.device == "cuda" and model.device != "cuda":
        raise InputError("model.device is cuda, and torch sees no GPU here: set model.device=cpu")
    template = ChatTemplate(find_tokenizer(model.base), recipe.chat)
    check_engine(model, recipe.rollout, recipe.plan.gpu, recipe.trainer.token_budget)
    log.info(f"loading {model.base}, with {model.adapter or 'no adapter'}")
    with closing(make_engine(model, recipe.rollout, ServerSetup(), recipe.trainer.token_budget)) as engine:
        if model.adapter:
            engine.load_stored(model.adapter)
        yield _Policy(job, template, engine)
