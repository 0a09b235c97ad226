"""Invented support tickets, and a server that speaks OpenAI's protocol."""

import json
import random
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.data import table

ENCODER, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
# The classes' names say nothing, so that only the records can teach them.
TOPICS = {
    "k1": ("invoice", "refund", "payment", "fee", "charge"),
    "k2": ("parcel", "courier", "delivery", "shipment", "postman"),
    "k3": ("password", "login", "website", "browser", "username"),
}
MOODS = {"m1": ("wonderful", "excellent", "lovely"), "m2": ("terrible", "awful", "dreadful")}
# The ids are in `seat`. Under a name such as `customer`, every run would have to say what its unit is.
HEADER = ["text", "label", "mood", "seat"]


def ticket(chance, topic, mood):
    return f"The {chance.choice(TOPICS[topic])} was {chance.choice(MOODS[mood])}" + " today" * chance.randrange(2)


def tickets(count, seed=0, each=2):
    chance, kinds = random.Random(seed), [(topic, mood) for topic in TOPICS for mood in MOODS]
    # The number keeps the tickets from being copies, which count once.
    numbers = random.Random(seed).sample(range(10_000, 100_000), count)
    texts = [f"{ticket(chance, *kinds[i % 6])} {number}" for i, number in enumerate(numbers)]
    return [[text, *kinds[i % 6], f"c{i // each}"] for i, text in enumerate(texts)]


def write_tickets(path, count, seed=0, each=2):
    path.write_bytes(table([HEADER, *tickets(count, seed, each)]))
    return path


def reply(text, finish="stop"):
    return 200, {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}]}


def any_ticket(request, number):
    """A model that ignores its prompt."""
    chance = random.Random(number)
    return reply(ticket(chance, chance.choice(list(TOPICS)), chance.choice(list(MOODS))))


def with_its_words(request, _):
    """A model that only lists the words that it is given."""
    words = re.search(r"language: (.*?)\. Reply", request["messages"][0]["content"])
    return reply(f"It is about {words[1] if words else 'nothing'}.")


@contextmanager
def serving(answer=any_ticket, models=("/srv/private/small.gguf",)):
    """`answer(request, its number)` gives a status and a body. The server keeps `requests` and every byte `heard`."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body):
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            if status != 503:  # Without this header the client pauses for as long as it sees fit.
                self.send_header("Retry-After", "0.01")
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            server.heard += f"{self.path}{self.headers}"
            self.send(200, {"object": "list", "data": [{"id": name} for name in models]})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            with lock:
                server.heard += f"{self.path}{self.headers}{body}"
                server.requests.append(request := json.loads(body) | {"path": self.path, "time": time.monotonic()})
                number = len(server.requests)
            self.send(*server.answer(request, number))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.heard, server.answer, server.handle_error = [], "", answer, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
