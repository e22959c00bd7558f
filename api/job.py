"""Turn what a client asked for into the engine's requests. This is the slow part, and runs off the event loop."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from kapitsad.api.errors import ApiError, BadField, ContextOverflow
from kapitsad.api.grammar.lark import ReplyGrammar, json_rule
from kapitsad.api.grammar.matcher import GrammarCompiler, GrammarConstraint, GrammarError
from kapitsad.api.model import ServedModel
from kapitsad.api.options import Options, OptionsReader
from kapitsad.api.prompt.conversation import Conversation, Tool
from kapitsad.api.prompt.template import ChatTemplate, Prompt
from kapitsad.api.reply.parser import ReplyForm
from kapitsad.scheduler.request import Request

_BAN_BIAS = -1e4


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


@dataclass(frozen=True)
class Job:
    id: str
    requests: Sequence[Request]
    """One for each choice of each prompt."""
    options: Options
    form: ReplyForm = field(default_factory=ReplyForm)
    starts_text: bool = False
    """The reply is a text of its own, and does not continue the prompt's."""


@dataclass(frozen=True)
class Planner:
    model: ServedModel
    grammars: GrammarCompiler
    vocab_size: int
    context_tokens: int

    @property
    def reader(self) -> OptionsReader:
        return OptionsReader(self.model.sampling, self.vocab_size)

    # Raw text

    def text_prompt(self, text: str) -> list[int]:
        tokens: list[int] = self.model.vocabulary.encode(text, self.context_tokens, add_bos=True).ids
        return tokens

    def raw_job(self, id_prefix: str, prompts: Sequence[Sequence[int]], options: Options) -> Job:
        job_id, fim = new_id(id_prefix), self.model.fim
        requests: list[Request] = []
        for tokens in prompts:
            prompt, stop_tokens = Prompt(tokens), self.model.stop_tokens
            if fim and fim.prefix_token in tokens:
                # The files given as context change less often than the text around the cursor.
                context_end = tokens.index(fim.prefix_token)
                prompt = Prompt(tokens, [context_end] if context_end > 1 else [])
                stop_tokens |= fim.stop_tokens
            requests += self._requests(job_id, len(requests), prompt, options, stop_tokens, None)
        return Job(job_id, requests, options)

    # Chat

    @property
    def _template(self) -> ChatTemplate:
        if self.model.template is None:
            raise ApiError(400, f"{self.model.name} has no chat template. Use /v1/completions.")
        return self.model.template

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        if conversation.tool_choice.mode == "none" and self._call_token is None:
            conversation = replace(conversation, tools=())
        return self._template.render(conversation, self.context_tokens)

    @property
    def _call_token(self) -> int | None:
        """Banning it rules out calls while the tools stay in the prompt, and so in the cached prefix."""
        return self.model.vocabulary.control_tokens.get(self._template.call_style.markers.start)

    def chat_job(self, id_prefix: str, conversation: Conversation, options: Options) -> Job:
        template, choice = self._template, conversation.tool_choice
        tools = conversation.callable_tools()
        prompt = self.chat_prompt(conversation)
        form = ReplyForm(template.think, prompt.thinking, tools, template.call_style, choice.parallel)
        constraint = None
        limited = choice.mode == "required" or choice.names is not None or any(tool.strict for tool in tools)
        if conversation.answer_schema or (tools and limited):
            form, constraint = self._constrain(form, conversation)
        elif conversation.tools and not tools and self._call_token is not None:
            logit_bias = {**options.sampling.logit_bias, self._call_token: _BAN_BIAS}
            options = replace(options, sampling=replace(options.sampling, logit_bias=logit_bias))
        job_id = new_id(id_prefix)
        requests = self._requests(job_id, 0, prompt, options, self.model.stop_tokens, constraint)
        return Job(job_id, requests, options, form, starts_text=not conversation.answer_start)

    def _constrain(self, form: ReplyForm, conversation: Conversation) -> tuple[ReplyForm, GrammarConstraint]:
        answer = conversation.answer_schema
        must_call = bool(form.tools) and conversation.tool_choice.mode == "required"
        if answer and conversation.answer_start:
            raise BadField(answer.path, "cannot be used when the last message is the assistant's")
        lenient = frozenset(tool.name for tool in form.tools if not tool.strict)
        tools = [replace(tool, strict=tool.strict or must_call) for tool in form.tools]
        form = replace(form, tools=tools, under_grammar=True, json_answer=answer is not None and not must_call)

        schema = answer.schema if answer else None

        def compile_for(tools: Sequence[Tool]) -> GrammarConstraint:
            grammar = ReplyGrammar(self.model.vocabulary, replace(form, tools=tools))
            return self.grammars.compile(grammar.lark(schema, must_call=must_call, lenient_tools=lenient))

        if answer:
            # Alone, since behind free reasoning a schema that nothing satisfies would fail only when it is reached.
            with _blaming(answer.path):
                self.grammars.compile(f"start: {json_rule(answer.schema)}")
        with _blaming("tools"):
            try:
                return form, compile_for(tools)
            except GrammarError:
                for tool in tools:
                    with _blaming(tool.path):
                        compile_for([tool])
                raise

    def _requests(
        self,
        job_id: str,
        first_index: int,
        prompt: Prompt,
        options: Options,
        stop_tokens: frozenset[int],
        constraint: GrammarConstraint | None,
    ) -> list[Request]:
        room = self.context_tokens - len(prompt.tokens)
        if room < 1:
            raise ContextOverflow(len(prompt.tokens), self.context_tokens)
        if (highest := max(prompt.tokens)) >= self.vocab_size:
            raise ApiError(400, f"The prompt holds token {highest}, which the tokenizer has but the model lacks.")
        return [
            Request(
                id=f"{job_id}-{index}" if (index := first_index + choice) else job_id,
                prompt=prompt.tokens,
                max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
                sampling=replace(options.sampling, seed=_choice_seed(options.sampling.seed, choice)),
                stop_tokens=stop_tokens,
                constraint=constraint.copy() if constraint and choice else constraint,
                boundaries=prompt.boundaries,
                trace=options.trace,
            )
            for choice in range(options.choices)
        ]


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise BadField(path, f"cannot be compiled: {error}") from None


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """Hashed, since with seed + choice, requests with neighbouring seeds would share replies."""
    if seed is None or choice == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}:{choice}".encode()).digest()[:7])
