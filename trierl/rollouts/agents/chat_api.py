"""OpenAI's Chat Completions format: reading a request, and writing its reply."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from trierl.chat.image_parts import image_in, is_image_part
from trierl.chat.messages import NOT_VARIABLES, Message, read_messages
from trierl.core.batch import Sample
from trierl.core.image_store import DATA_URL
from trierl.core.trie import Tokens
from trierl.rollouts.marks import join_parts

MODEL = "policy"  # the name that /v1/models lists; an episode may use any one name
ROLES = ("system", "user", "assistant", "tool")
# These do not change what is sampled.
IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("verbosity", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These would change it, and so each is taken only at the value that does nothing.
NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "reasoning_effort": "none",
    "functions": [],
    "function_call": "none",
}


class APIError(Exception):
    """A refusal that the client gets as an HTTP status and a JSON body."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        about = {"type": "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **about}}


def unsupported(name: str, value: Any, advice: str = "leave it out") -> APIError:
    message = f"`{name}` is {value!r:.80}, which the model in training cannot honour: {advice}"
    return APIError(400, "unsupported_parameter", message, name)


class ChatRequest(BaseModel):
    """The fields that are acted on. `messages` are in the form that chat templates take."""

    model_config = ConfigDict(strict=True)

    messages: list[Message]
    model: str = MODEL
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=64)
    stream: bool = False
    stream_options: dict[str, Any] = {}
    logprobs: bool = False
    temperature: float | None = None
    seed: int | None = None
    top_p: float = 1.0
    # vLLM's
    top_k: int = 0
    return_token_ids: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("messages")
    @classmethod
    def _for_templates(cls, items: list[Message]) -> list[Message]:
        messages = read_messages([_with_text_content(_with_usual_keys(item)) for item in items])
        names = {}  # of the tools, by the ids of their calls
        for message in messages:
            if message["role"] not in ROLES:
                raise ValueError(f"the role {message['role']!r:.40} is none of {', '.join(ROLES)}")
            for call in message.get("tool_calls", []):
                names[str(call.get("id"))] = _function_name(call)
                arguments = call["function"].get("arguments", {})  # clients add keys of their own
                call["function"] = {"name": _function_name(call), "arguments": arguments}
            if message.get("reasoning_content"):
                message["thinking"] = message["reasoning_content"]  # as gpt-oss's template calls it
            if message["role"] == "tool":
                message.setdefault("name", names.get(str(message.get("tool_call_id")), "unknown"))
        return messages

    @field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            _function_name(tool)
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        reserved = variables.keys() & NOT_VARIABLES
        if reserved:
            raise ValueError(f"{min(reserved)} is not a variable of the template")
        return variables

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"


def _with_usual_keys(item: Message) -> Message:
    usual = {"role": "system"} if item.get("role") == "developer" else {}
    if item.get("role") == "assistant":
        calls = item.get("tool_calls") or []
        if not isinstance(calls, list):
            raise ValueError(f"tool_calls is {calls!r:.60}, not a list")
        for call in calls:
            _function_name(call)
        usual["content"] = item.get("content") or ""
        usual["reasoning_content"] = item.get("reasoning_content") or item.get("reasoning") or ""
    elif item.get("tool_calls"):
        raise ValueError("only the assistant's messages have tool_calls")
    return item | usual


def _with_text_content(item: Message) -> Message:
    """Its content as one string, in which only an image that it has sent leaves a mark."""
    content: Any = item.get("content", item.get("value"))
    if _is_list_of_parts(item, content):
        parts = list(map(_read_part, content))
    elif isinstance(content, str) or (item.get("role") == "tool" and content is not None):
        parts = [str(content)]
    else:
        raise ValueError(f"expected a message with a role and content, found {item!r:.80}")
    if item.get("role") == "assistant" and not all(isinstance(part, str) for part in parts):
        raise ValueError("the assistant's messages cannot hold an image")
    return item | {"content": join_parts(parts)}


def _is_list_of_parts(item: Message, content: Any) -> bool:
    """A tool's result may also be a list of records."""
    if not isinstance(content, list):
        return False
    has_image = any(is_image_part(part) and image_in(part) for part in content)
    return item.get("role") != "tool" or has_image or all(map(_is_text_part, content))


def _is_text_part(part: Any) -> bool:
    is_typed = isinstance(part, dict) and part.get("type") == "text"
    return is_typed and isinstance(part.get("text"), str)


def _read_part(part: Any) -> str | dict[str, str]:
    """A text, or an image as `add_image` takes it."""
    if _is_text_part(part):
        return part["text"]
    if not is_image_part(part):
        raise ValueError(f"expected a `text` or an `image_url` part, found {part!r:.80}")
    url = image_in(part)
    if not (isinstance(url, str) and DATA_URL.match(url)):
        raise ValueError(
            f"the image {url!r:.60} is not a data: URL, and no address or path is opened: send "
            "its content, as in data:image/png;base64,..."
        )
    return {"url": url}


def _function_name(item: Any) -> str:
    """Of a tool, or of a call."""
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"expected a function with a name, found {item!r:.80}")
    return function["name"]


def read_request(body: bytes) -> ChatRequest:
    """Raises an `APIError` that names the field at fault. A null is the same as no field."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise APIError(400, "invalid_json", "the request's body is not a JSON object")
    given = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(given.keys() - ChatRequest.model_fields.keys() - IGNORED):
        if given[name] != NEUTRAL.get(name):
            raise unsupported(name, given[name])
    try:
        request = ChatRequest.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name, problem = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        raise APIError(400, "invalid_value", f"`{name}`: {problem}", name) from None
    if request.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", request.tool_choice, "ask for the call in the prompt")
    return request


class Choice(NamedTuple):
    """One of a request's `n` samples, as the client is to get it."""

    sample: Sample
    message: Message
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_texts: Sequence[str] = ()  # if log-probs are asked for


def write_reply(
    request: ChatRequest, choices: Sequence[Choice], prompt_ids: Tokens
) -> dict[str, Any]:
    written = sum(len(choice.sample.completion_ids) for choice in choices)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_write_choice(request, index, x) for index, x in enumerate(choices)],
        "usage": {
            "prompt_tokens": len(prompt_ids),
            "completion_tokens": written,
            "total_tokens": len(prompt_ids) + written,
        },
        **({"prompt_token_ids": prompt_ids} if request.return_token_ids else {}),
    }


def _write_choice(request: ChatRequest, index: int, choice: Choice) -> dict[str, Any]:
    message = {"role": "assistant", "content": choice.message["content"], "refusal": None}
    reasoning = choice.message.get("reasoning_content") or choice.message.get("thinking")
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = choice.message.get("tool_calls")
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_write_call(call) for call in calls]
    tokens: list[dict[str, Any]] = [
        {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []}
        for text, logprob in zip(choice.token_texts, choice.sample.logprobs, strict=False)
    ]
    return {
        "index": index,
        "message": message,
        "finish_reason": choice.finish_reason,
        "logprobs": {"content": tokens, "refusal": None} if request.logprobs else None,
        **({"token_ids": choice.sample.completion_ids} if request.return_token_ids else {}),
    }


def _write_call(call: Message) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}


def write_events(request: ChatRequest, reply: dict[str, Any]) -> str:
    """The reply as a stream of server-sent events."""
    events = [*map(json.dumps, _chunks(request, reply)), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events)


def _chunks(request: ChatRequest, reply: dict[str, Any]) -> Iterator[dict[str, Any]]:
    head = {name: reply[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    first_only = {name: reply[name] for name in reply.keys() & {"prompt_token_ids"}}
    for choice in map(dict, reply["choices"]):
        delta = dict(choice.pop("message"))
        calls = delta.get("tool_calls")
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        yield {**head, **first_only, "choices": [{**choice, "delta": delta, "finish_reason": None}]}
        ending = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
        yield {**head, "choices": [ending]}
        first_only = {}
    if request.stream_options.get("include_usage"):
        yield {**head, "choices": [], "usage": reply["usage"]}
