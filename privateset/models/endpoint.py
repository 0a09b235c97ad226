"""A model behind an OpenAI-compatible server. It is sent prompts and its own earlier texts, and never a record."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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


class Endpoint:
    """Without a `model`, it asks the server for its only one. `name` is fit to publish."""

    batch = 4 * AT_ONCE

    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        self._openai, self._key = library("openai"), os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY} has characters that a key cannot have. Set it again.")
        self._client = self._openai.OpenAI(
            base_url=_base_url(url), api_key=self._key or "none", timeout=timeout, max_retries=RETRIES
        )
        self._limit = "max_tokens"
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
                fix = f"Set {KEY} to a key that it accepts" if status in (401, 403) else busy
            else:
                cause, fix = "its answer is not in OpenAI's format", "Check the URL, which usually ends in /v1"
            raise EndpointError(f"The server at --endpoint failed: {cause}. {fix}.") from None

    def _only_model(self) -> str:
        with self._calling():
            try:
                names = [str(model.id) for model in self._client.with_options(max_retries=1).models.list()]
            except self._openai.APIStatusError:  # Not every server lists its models, or needs one named.
                names = []
        if len(names) > 1:
            raise InputError(f"The server at --endpoint has {', '.join(names)[:300]}. Choose one with --model.")
        return names[0] if names else "default"

    def _ask(self, prompt: Prompt, temperature: float) -> str:
        # The limit is a tenth over the length asked for, so that a model that obeys can finish its sentence.
        tokens = prompt.tokens + prompt.tokens // 10 + 2 * len(prompt.opening.split())
        words = max(3, round(0.7 * prompt.tokens) + len(prompt.opening.split()))
        blank = f' Fill in the blank in this one: "{prompt.opening} ____"' * bool(prompt.opening)
        text = f"{prompt.text}{blank} Reply with the whole text alone, in about {words} words."
        request = {"model": self._model, "messages": [{"role": "user", "content": text}], "temperature": temperature}
        with self._calling():
            limit = self._limit
            try:
                answer = self._client.chat.completions.create(**request, **{limit: tokens})
            except self._openai.BadRequestError as error:
                if error.code in _FILTERED:
                    return ""
                # Newer OpenAI models know the limit only by a newer name.
                if limit != "max_tokens" or "max_completion_tokens" not in str(error):
                    raise
                self._limit = "max_completion_tokens"
                return self._ask(prompt, temperature)
            for choice in answer.choices[:1]:
                reply, most = without_reasoning(choice.message.content or ""), tokens * _TOKEN_CHARACTERS
                return tidy(
                    reply[:most].replace("____", " "), cut=choice.finish_reason == "length" or len(reply) > most
                )
        return ""

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            return list(pool.map(lambda prompt: self._ask(prompt, temperature), prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
