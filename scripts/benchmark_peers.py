"""The product's networks beside other engines. Those are no requirement, and docs/development.md names them."""

import copy
import importlib
import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import torch
from baselines import Step
from timing import Results, matrix_rate, seconds, significant
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import Synthesis, SynthesisConfig
from privateset.methods.text.keywords.drafting import DEFAULT_WRITER
from privateset.models.causal import CausalNetwork, Continuation
from privateset.models.encoders.images import ImageEncoder, load_encoders, micro_batch_size_of
from privateset.models.encoders.text import TextEncoder, of_equal_length
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD, quick_type
from privateset.system.options import ENCODER_SIZE, IMAGE_ENCODERS

IMAGES = 120
TEXTS = 500
TEXT_LENGTHS = (6, 30)  # In tokens.
# One batch of drafts: how many, and the tokens that each reads and writes.
DRAFTS = 128
PROMPT_TOKENS = 16
DRAFT_TOKENS = 24

# From a batch of inputs to its features.
Engine = Callable[[Tensor], Any]


def _flops(step: Step) -> int:
    """The operations in a step's products and convolutions. Fused attention would hide its own."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def _rate_figures(flops: float, taken: float, rate: float) -> dict[str, float]:
    return {"gflops": round(rate / 1e9), "share_of_rate": round(flops / taken / rate, 2)}


class _Exported(nn.Module):
    """An encoder's `function` as a module, with the `network` that holds its weights."""

    def __init__(self, network: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network = network
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


def _peer_engines(module: nn.Module, example: Tensor, varying_axes: Sequence[int]) -> dict[str, Engine]:
    """ONNX Runtime and OpenVINO in float32, with as many threads as torch has."""
    onnxruntime = importlib.import_module("onnxruntime")
    openvino = importlib.import_module("openvino")
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/encoder.onnx"
        dynamic_axes = {"x": list(varying_axes)}
        torch.onnx.export(module.eval(), (example,), path, input_names=["x"], dynamic_axes=dynamic_axes, dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        compiled = openvino.compile_model(path, "CPU", settings)
    return {
        "onnxruntime": lambda x: session.run(None, {"x": x.numpy()})[0],
        "openvino": lambda x: compiled(x.numpy())[0],
    }


def _beside_peers(
    ours: Step, module: nn.Module, batches: Sequence[Tensor], varying_axes: Sequence[int], rate: float
) -> dict[str, Any]:
    """Time `ours` beside the peers, which get the same records as `batches`. `difference` is between the features."""
    engines = _peer_engines(module, batches[0], varying_axes)

    def run_all(engine: Engine) -> list[Any]:
        return [engine(batch) for batch in batches]

    times = seconds({"ours": ours} | {name: partial(run_all, engine) for name, engine in engines.items()}, rounds=3)
    expected = module(batches[-1]).numpy()
    difference = max(np.abs(engine(batches[-1]) - expected).max() for engine in engines.values())
    return {
        "seconds": times,
        "faster": round(min(times[name] for name in engines) / times["ours"], 2),
        "difference": significant(difference, 1),
        **_rate_figures(_flops(partial(run_all, module)), times["ours"], rate),
    }


@torch.no_grad()
def encoding(device: torch.device) -> Results:
    """The default encoders on a CPU. Ours also works out each image's texture, which the peers are spared."""
    cpu = torch.device("cpu")
    rate = matrix_rate(cpu)
    images = torch.rand(IMAGES, 3, ENCODER_SIZE, ENCODER_SIZE)
    batches = images.split(micro_batch_size_of(ENCODER_SIZE, cpu))
    for encoder in load_encoders(IMAGE_ENCODERS, None, cpu):
        exported = _stock(encoder, copy.deepcopy(encoder.network))
        if hasattr(exported.network.model, "set_input_size"):  # ONNX cannot resize its positions in each pass.
            exported.network.model.set_input_size((ENCODER_SIZE, ENCODER_SIZE))
        module = _Exported(exported.network, exported)
        figures = _beside_peers(partial(encoder.features, images), module, batches, (), rate)
        yield {"encoder": encoder.name, "records": IMAGES, **figures}

    text_encoder = TextEncoder(None, cpu)
    shortest, longest = TEXT_LENGTHS
    lengths = torch.randint(shortest, longest + 1, (TEXTS, 1))
    tokens = torch.randint(len(text_encoder.table), (TEXTS, longest)).where(torch.arange(longest) < lengths, PAD)
    embeddings = [text_encoder.table[ids] for _, ids in of_equal_length(tokens, text_encoder.micro_batch_size)]

    def pooled(framed: Tensor) -> Tensor:
        return text_encoder.pool(text_encoder.network(inputs_embeds=framed).last_hidden_state)

    batches = tuple(text_encoder.framed(batch) for batch in embeddings)
    module = _Exported(text_encoder.network, pooled)
    figures = _beside_peers(partial(text_encoder.of_tokens, tokens), module, batches, (0, 1), rate)
    yield {"encoder": text_encoder.name, "records": TEXTS, **figures}


def few_digits(folder: str) -> Path:
    """The first 800 training images of four digits, in a file."""
    records = read(baselines.MNIST, ReadOptions())
    rows = (records.y < 4).nonzero()[:800, 0]
    path = Path(folder) / "digits.npz"
    np.savez(path, x=records.x[rows, 0].numpy(), y=records.y[rows].numpy())
    return path


def _stock(encoder: ImageEncoder, network: Any) -> ImageEncoder:
    """The encoder with another `network`, which is never streamlined."""
    stock = copy.copy(encoder)
    stock.network = network
    stock.for_samples = stock
    return stock


def synthesis(device: torch.device) -> Results:
    """A step on 40 images with the default encoders: ours, and with the stock networks, plain and compiled."""
    with tempfile.TemporaryDirectory() as folder:
        coreset = privateset.distill(
            few_digits(folder), 10, preset="pretrained", teacher_only=True, device=device, progress=False
        )
    settings = coreset.recipe["settings"]
    config = SynthesisConfig((1, ENCODER_SIZE, ENCODER_SIZE), tuple(settings["thumbnail"]), 10, 100, "pixels", 0)
    measured = Statistics.of(coreset.statistics, settings, 4)
    encoders = load_encoders(IMAGE_ENCODERS, None, device)

    def step_with(chosen: Sequence[ImageEncoder]) -> Step:
        return partial(next, Synthesis(measured, chosen, config, {}).run())

    work = {
        "ours": step_with(encoders),
        "plain": step_with([_stock(encoder, encoder.network) for encoder in encoders]),
        "compiled": step_with([_stock(encoder, torch.compile(encoder.network)) for encoder in encoders]),
    }
    turns = len(encoders) - 1  # The steps take the later encoders in turn.
    flops = sum(_flops(work["plain"]) for _ in range(turns)) / turns
    times = seconds(work, rounds=5, length=turns)
    yield {
        "precision": str(quick_type(device)),
        "seconds": times,
        "faster": round(times["compiled"] / times["ours"], 2),
        **_rate_figures(flops, times["ours"], matrix_rate(device, quick_type(device))),
    }


def _write_gguf(network: Any, path: Path) -> None:
    """A Llama network in llama.cpp's format, only to be timed. It has no tokenizer, and keeps its rows' order."""
    gguf = importlib.import_module("gguf")
    config = network.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        their_name = names.get_name(name, try_suffixes=(".weight",))
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:
            as_bytes = weight.cpu().view(torch.uint8).numpy()
            writer.add_tensor(their_name, as_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(their_name, weight.float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_seconds(path: Path, flash_attention: str) -> float:
    """llama.cpp's own figure for a batch of drafts, which leaves out loading."""
    threads = torch.get_num_threads()
    sizes = f"-npl {DRAFTS} -npp {PROMPT_TOKENS} -ntg {DRAFT_TOKENS} -c {DRAFTS * 256}"
    flags = f"{sizes} -t {threads} -tb {threads} -fa {flash_attention} --output-format jsonl"
    done = subprocess.run(
        ["llama-batched-bench", "-m", path, *flags.split()], check=True, capture_output=True, text=True
    )
    [line] = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    return significant(json.loads(line)["t"], 3)


@torch.no_grad()
def drafts(device: torch.device) -> Results:
    """The default writer on a CPU, for random tokens. Neither side draws a token from its logits."""
    cpu = torch.device("cpu")
    network = LanguageModel(DEFAULT_WRITER, cpu).network
    prompts = torch.randint(network.config.vocab_size, (DRAFTS, PROMPT_TOKENS))

    def write() -> None:
        continuation = Continuation(CausalNetwork(network), prompts.tolist(), 0, cpu)
        for _ in range(DRAFT_TOKENS):
            continuation.append(prompts[:, :1])

    times = seconds({"ours": write}, rounds=2, warm=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "writer.gguf"
        _write_gguf(network, path)
        times["llama.cpp"] = min(_llama_seconds(path, flash_attention) for flash_attention in ("on", "off"))

    in_layers = sum(weight.numel() for weight in network.model.layers.parameters())
    in_output = network.get_output_embeddings().weight.numel()
    flops = 2 * DRAFTS * (in_layers * (PROMPT_TOKENS + DRAFT_TOKENS) + in_output * (1 + DRAFT_TOKENS))
    yield {
        "model": DEFAULT_WRITER,
        "precision": str(network.dtype),
        "seconds": times,
        "faster": round(times["llama.cpp"] / times["ours"], 2),
        **_rate_figures(flops, times["ours"], matrix_rate(cpu, network.dtype)),
    }
