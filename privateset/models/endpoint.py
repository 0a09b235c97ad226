"""A model behind an OpenAI-compatible server. It is sent prompts and its own earlier texts, and never a record."""

import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from privateset.models.pretrained import library
from privateset.models.writing import Prompt, tidy, without_reasoning
from privateset.system.errors import InputError

KEY = "OPENAI_API_KEY"
# The client retries time-outs, lost connections, 429 and 5xx, with a growing pause or the one that the server asks for.
RETRIES = 6
AT_ONCE = 4
# A server that ignores the limit on tokens is cut at this many characters for each.
_TOKEN_CHARACTERS = 12
# The codes with which a server refuses one prompt, and would still answer others.
_FILTERED = ("content_filter", "content_policy_violation", "invalid_prompt")
# More tokens for a model that reasons before it answers, whether aloud or in tokens that it hides.
REASONING_TOKENS = 4096
# How reasoning reads when its template opened the tag and the limit came before its end.
_THINKING_ALOUD = re.compile(
    r"(?i)\bthe user (?:wants|asks|asked|is asking)|\blet me think\b|\bwe need to (?:write|produce)"
)


class EndpointError(RuntimeError):
    """The server failed, after any retries. The message has the cause and the fix, and never the key."""


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        sound = False
    if not sound or parts.username or parts.query:
        raise InputError(f"--endpoint must be a URL such as http://localhost:8080/v1. A key goes in {KEY}, not in it.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class _Reply:
    """`reasoned` says that the server spent tokens on reasoning, and `cut` that the limit ended the reply."""

    text: str = ""
    cut: bool = False
    reasoned: bool = False


def _reply_of(answer: Any) -> _Reply:
    """Without reasoning. It is empty if the model refused, or if a filter ended it."""
    if len(answer.choices) == 0:
        return _Reply()
    choice = answer.choices[0]
    message = choice.message
    if choice.finish_reason == "content_filter" or getattr(message, "refusal", None):
        return _Reply()
    content = message.content or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] in ("text", "output_text"))
    cut = choice.finish_reason == "length"
    text = without_reasoning(content)
    if cut and _THINKING_ALOUD.search(text):
        text = ""
    return _Reply(text, cut, reasoned=text != content or (cut and not text.strip()))


class Endpoint:
    """Without a `model`, it asks the server for its only one. `name` is fit to publish."""

    batch = 4 * AT_ONCE

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self._openai, self._key = library("openai"), os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY} has characters that a key cannot have. Set it again.")
        base_url = _base_url(url)
        parts = urlsplit(base_url)
        is_local = _is_this_machine(parts.hostname or "")
        self._may_send_key = parts.scheme == "https" or is_local
        self._client = self._openai.OpenAI(
            base_url=base_url,
            api_key=self._key if self._key and self._may_send_key else "none",
            timeout=timeout,
            max_retries=RETRIES,
            # A proxy from the environment is another host.
            http_client=self._openai.DefaultHttpxClient(trust_env=not is_local),
        )
        # What the server has shown of itself. Whether its model reasons is unknown until a reply is cut.
        self._limit = "max_tokens"
        self._takes_temperature = True
        self._reasons: bool | None = None
        self._model = model or self._only_model()
        # A local server names its model by a path, whose folders are the holder's.
        self.name = self._model.replace("\\", "/").rstrip("/").rpartition("/")[2]

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (self._openai.OpenAIError, ValueError, TypeError, LookupError, AttributeError) as error:
            status = getattr(error, "status_code", 0)
            if isinstance(error, self._openai.APITimeoutError):
                cause, fix = "it did not answer in time", "Raise --timeout"
            elif isinstance(error, self._openai.APIConnectionError):
                cause, fix = "it cannot be reached", "Check that it is running, and the URL"
            elif status:
                said = str(getattr(error, "body", None) or "").replace(self._key or "\0", "[the key]")[:300]
                cause = f"it answered with status {status} {said}".strip()
                busy = "Wait until it has room" if status == 429 or status >= 500 else "Check the URL and --model"
                fix = self._fix_for_key() if status in (401, 403) else busy
            else:
                cause, fix = "its answer is not in OpenAI's format", "Check the URL, which usually ends in /v1"
            raise EndpointError(f"The server at --endpoint failed: {cause}. {fix}.") from None

    def _fix_for_key(self) -> str:
        if self._may_send_key:
            return f"Set {KEY} to a key that it accepts"
        return "No key is sent to another host over plain http, so give an https URL or a tunnel on localhost"

    def _only_model(self) -> str:
        with self._calling():
            try:
                names = [str(model.id) for model in self._client.with_options(max_retries=1).models.list()]
            except self._openai.APIStatusError:  # Not every server lists its models, or needs one named.
                names = []
        if len(names) > 1:
            raise InputError(f"The server at --endpoint has {', '.join(names)[:300]}. Choose one with --model.")
        return names[0] if names else "default"

    def _complete(self, text: str, tokens: int, temperature: float) -> _Reply:
        """One call, made again without any setting that the server says it does not know."""
        settings: dict[str, float] = {self._limit: tokens}
        if self._takes_temperature:
            settings["temperature"] = temperature
        messages = [{"role": "user", "content": text}]
        try:
            return _reply_of(self._client.chat.completions.create(model=self._model, messages=messages, **settings))
        except (self._openai.BadRequestError, self._openai.UnprocessableEntityError) as error:
            if error.code in _FILTERED:
                return _Reply()
            if "max_tokens" in settings and "max_completion_tokens" in str(error):
                self._limit = "max_completion_tokens"
            elif "temperature" in settings and "temperature" in str(error):
                self._takes_temperature = False
            elif tokens > REASONING_TOKENS and not self._reasons:  # Its context has no room for so many.
                return _Reply(cut=True)
            else:
                raise
        return self._complete(text, tokens, temperature)

    def _answer(self, text: str, tokens: int, temperature: float) -> _Reply:
        """A cut reply may be all reasoning. The first is asked for again with room to spare, to find out."""
        if not self._reasons:
            reply = self._complete(text, tokens, temperature)
            if not reply.cut or (self._reasons is False and not reply.reasoned):
                return reply
        longer = self._complete(text, tokens + REASONING_TOKENS, temperature)
        if not self._reasons:
            self._reasons = longer.reasoned or (reply.reasoned and bool(longer.text))
        if self._reasons and longer.cut and not longer.reasoned:
            return _Reply()
        return longer

    def _ask(self, prompt: Prompt, temperature: float) -> str:
        # The limit is a tenth over the length asked for, so that a model that obeys can finish its sentence.
        tokens = prompt.tokens + prompt.tokens // 10 + 2 * len(prompt.opening.split())
        words = max(3, round(0.7 * prompt.tokens) + len(prompt.opening.split()))
        blank = f' Fill in the blank in this one: "{prompt.opening} ____"' if prompt.opening else ""
        text = f"{prompt.text}{blank} Reply with the whole text alone, in about {words} words."
        with self._calling():
            reply = self._answer(text, tokens, temperature)
        most = tokens * _TOKEN_CHARACTERS
        return tidy(reply.text[:most].replace("____", " "), cut=reply.cut or len(reply.text) > most)

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            return list(pool.map(lambda prompt: self._ask(prompt, temperature), prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
