"""A model behind an OpenAI-compatible server. It is sent prompts and its own earlier texts, and never a record.

The `openai` package is an optional extra, so its objects are annotated as `Any`.
"""

import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from privateset.models.pretrained import library
from privateset.models.writing import Prompt, tidy, without_reasoning
from privateset.system.errors import InputError

# The environment variable that holds the key.
KEY = "OPENAI_API_KEY"
# The client retries time-outs, lost connections, 429 and 5xx, with a growing pause or the one that the server asks for.
RETRIES = 6
# How many calls are under way at once.
CONCURRENT_CALLS = 4
# The extra tokens for a model that reasons before it answers, whether aloud or in tokens that it hides.
REASONING_TOKENS = 4096

# A prompt states its length in words, at about this many per token.
_WORDS_PER_TOKEN = 0.7
_MIN_WORDS = 3
# The reply of a server that ignores the limit on tokens is cut at this many characters per token.
_MAX_CHARACTERS_PER_TOKEN = 12
# How much of a server's own words a message repeats.
_MAX_QUOTED_CHARACTERS = 300
# Stands for the part of a text that the model is to fill in.
_BLANK = "____"
# The codes with which a server refuses one prompt, and would still answer others.
_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")
# How reasoning reads when it has neither tag, because the template opened it and the limit came before its end.
_THINKING_ALOUD = re.compile(
    r"(?i)\bthe user (?:wants|asks|asked|is asking)|\blet me think\b|\bwe need to (?:write|produce)"
)
# The client does not validate an answer, so one in another format raises any of these while it is read.
_MALFORMED_ANSWER_ERRORS = (ValueError, TypeError, LookupError, AttributeError)


class EndpointError(RuntimeError):
    """The server failed, after any retries. The message has the cause and the fix, and never the key."""


@dataclass(frozen=True)
class _Reply:
    """A server's answer to one call.

    Attributes:
        text: What the model wrote, without its reasoning. It is empty if the model refused or a filter ended it.
        cut: Whether the limit on tokens ended the reply.
        reasoned: Whether the model spent tokens on reasoning.
    """

    text: str = ""
    cut: bool = False
    reasoned: bool = False


class Endpoint:
    """A `Writer` that calls a server. Without a `model`, it asks the server for the only one that it has.

    Attributes:
        name: The model's name, in a form that is fit to publish.
    """

    batch = 4 * CONCURRENT_CALLS

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self._openai = library("openai")
        self._key = _key_from_environment()
        base_url = _base_url(url)
        address = urlsplit(base_url)
        is_local = _is_this_machine(address.hostname or "")
        self._may_send_key = address.scheme == "https" or is_local
        self._client = self._openai.OpenAI(
            base_url=base_url,
            api_key=self._key if self._key and self._may_send_key else "none",
            timeout=timeout,
            max_retries=RETRIES,
            # A proxy from the environment is another host, so a call to this machine must not go through it.
            http_client=self._openai.DefaultHttpxClient(trust_env=not is_local),
        )

        # These three are learnt from the server's answers. Whether its model reasons is unknown until a reply is cut.
        self._token_limit_key = "max_tokens"
        self._takes_temperature = True
        self._model_reasons: bool | None = None

        self._model = model or self._only_model()
        # A local server names its model by a path, whose folders are the holder's own business.
        self.name = self._model.replace("\\", "/").rstrip("/").rpartition("/")[2]

    def _only_model(self) -> str:
        with self._explaining_failures():
            try:
                names = [str(model.id) for model in self._client.with_options(max_retries=1).models.list()]
            except self._openai.APIStatusError:  # Not every server lists its models, or needs one named.
                names = []
        if len(names) > 1:
            listing = ", ".join(names)[:_MAX_QUOTED_CHARACTERS]
            raise InputError(f"The server at --endpoint has {listing}. Choose one with --model.")
        return names[0] if names else "default"

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        """Return one tidy text for each prompt. A text is empty if the model wrote nothing."""
        pool = ThreadPoolExecutor(CONCURRENT_CALLS)
        try:
            return list(pool.map(partial(self._write_one, temperature=temperature), prompts))
        finally:
            # After a failure or an interrupt, the calls that are left are not waited for.
            pool.shutdown(wait=False, cancel_futures=True)

    def _write_one(self, prompt: Prompt, temperature: float) -> str:
        max_tokens = _token_limit(prompt)
        with self._explaining_failures():
            reply = self._ask_with_room_to_reason(_message_for(prompt), max_tokens, temperature)
        max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        text = reply.text[:max_characters].replace(_BLANK, " ")
        return tidy(text, cut=reply.cut or len(reply.text) > max_characters)

    def _ask_with_room_to_reason(self, message: str, max_tokens: int, temperature: float) -> _Reply:
        """Get a reply, with a higher limit on tokens if the model reasons.

        A reply that was cut may be all reasoning. The first such reply is asked for again with room to spare, to find
        out whether the model reasons.
        """
        short_reply = _Reply()
        if not self._model_reasons:
            short_reply = self._ask(message, max_tokens, temperature)
            known_not_to_reason = self._model_reasons is False and not short_reply.reasoned
            if not short_reply.cut or known_not_to_reason:
                return short_reply

        long_reply = self._ask(message, max_tokens + REASONING_TOKENS, temperature)
        if not self._model_reasons:
            self._model_reasons = long_reply.reasoned or (short_reply.reasoned and bool(long_reply.text))
        if self._model_reasons and long_reply.cut and not long_reply.reasoned:
            # The reasoning never reached its closing tag, so none of this reply is the text.
            return _Reply()
        return long_reply

    def _ask(self, message: str, max_tokens: int, temperature: float) -> _Reply:
        """Make one call. If the server says that it does not know a setting, make it again without that setting."""
        settings: dict[str, float] = {self._token_limit_key: max_tokens}
        if self._takes_temperature:
            settings["temperature"] = temperature
        messages = [{"role": "user", "content": message}]
        try:
            return _parse_reply(self._client.chat.completions.create(model=self._model, messages=messages, **settings))
        except (self._openai.BadRequestError, self._openai.UnprocessableEntityError) as error:
            if error.code in _FILTER_CODES:
                return _Reply()
            if "max_tokens" in settings and "max_completion_tokens" in str(error):
                self._token_limit_key = "max_completion_tokens"
            elif "temperature" in settings and "temperature" in str(error):
                self._takes_temperature = False
            elif max_tokens > REASONING_TOKENS and not self._model_reasons:
                # The model's context has no room for so many tokens.
                return _Reply(cut=True)
            else:
                raise
        return self._ask(message, max_tokens, temperature)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Turn a failed call in the block into an `EndpointError`. The original is dropped, as it may hold the key."""
        try:
            yield
        except (self._openai.OpenAIError, *_MALFORMED_ANSWER_ERRORS) as error:
            raise EndpointError(f"The server at --endpoint failed: {self._cause_and_fix(error)}.") from None

    def _cause_and_fix(self, error: Any) -> str:
        if isinstance(error, self._openai.APITimeoutError):
            return "it did not answer in time. Raise --timeout"
        if isinstance(error, self._openai.APIConnectionError):
            return "it cannot be reached. Check that it is running, and the URL"
        if not isinstance(error, self._openai.APIStatusError):
            return "its answer is not in OpenAI's format. Check the URL, which usually ends in /v1"

        body = str(error.body or "")
        if self._key:
            body = body.replace(self._key, "[the key]")
        cause = f"it answered with status {error.status_code} {body[:_MAX_QUOTED_CHARACTERS]}".strip()
        return f"{cause}. {self._fix_for_status(error.status_code)}"

    def _fix_for_status(self, status: int) -> str:
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return "Wait until it has room"
        if status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "Check the URL and --model"
        if self._may_send_key:
            return f"Set {KEY} to a key that it accepts"
        return "No key is sent to another host over plain http, so give an https URL or a tunnel on localhost"


def _key_from_environment() -> str:
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY} has characters that a key cannot have. Set it again.")
    return key


def _base_url(url: str) -> str:
    """Return the URL under which the server's routes lie. The user may have given it with more or less of the path."""
    if not isinstance(url, str) or not _is_plain_http_url(url.strip()):
        raise InputError(f"--endpoint must be a URL such as http://localhost:8080/v1. A key goes in {KEY}, not in it.")
    address = urlsplit(url.strip())
    path = address.path.rstrip("/").removesuffix("/chat/completions")
    return address._replace(path=path or "/v1").geturl()


def _is_plain_http_url(url: str) -> bool:
    """Whether a URL names a web server, and has no user name or query, in which a key could hide."""
    try:
        address = urlsplit(url)
        port = address.port
    except ValueError:
        return False
    names_server = address.scheme in ("http", "https") and bool(address.hostname) and port != 0
    return names_server and not address.username and not address.query


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name, and not an address.
        return host == "localhost"


def _token_limit(prompt: Prompt) -> int:
    """Return the limit on a reply's tokens.

    It is a tenth over the length asked for, so that a model that obeys can finish its sentence. The reply repeats the
    prompt's opening, so each word of that gets two tokens more.
    """
    return prompt.tokens + prompt.tokens // 10 + 2 * len(prompt.opening.split())


def _message_for(prompt: Prompt) -> str:
    """Word a prompt for a chat model, which cannot be made to start with the opening and so is asked to."""
    words = max(_MIN_WORDS, round(_WORDS_PER_TOKEN * prompt.tokens) + len(prompt.opening.split()))
    message = prompt.text
    if prompt.opening:
        message += f' Fill in the blank in this one: "{prompt.opening} {_BLANK}"'
    return f"{message} Reply with the whole text alone, in about {words} words."


def _parse_reply(completion: Any) -> _Reply:
    if len(completion.choices) == 0:
        return _Reply()
    choice = completion.choices[0]
    if choice.finish_reason == "content_filter" or getattr(choice.message, "refusal", None):
        return _Reply()

    content = choice.message.content or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] in ("text", "output_text"))
    cut = choice.finish_reason == "length"
    text = without_reasoning(content)
    if cut and _THINKING_ALOUD.search(text):
        text = ""

    reasoned_aloud = text != content
    reasoned_in_hiding = cut and not text.strip()
    return _Reply(text, cut, reasoned=reasoned_aloud or reasoned_in_hiding)
