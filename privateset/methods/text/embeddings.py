"""`distill` on text: `run` learns token embeddings and then a teacher, and `finish` decodes them into words."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from privateset.methods.distillation import Distillation
from privateset.methods.matching.loop import MAX_REHEARSAL_RECORDS, SAMPLES, MatchingLoop, estimate_for
from privateset.methods.matching.objective import Objective
from privateset.methods.matching.planning import paper_plan
from privateset.methods.matching.plans import STEPS
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.state import State, prefixed, run_loop, under
from privateset.methods.text.decoding import GreedyDecoder, nearest_words, ordinary_words
from privateset.methods.text.descriptions import class_texts, used_descriptions
from privateset.methods.text.objectives import CnnMatching, CnnPlan, ProbeMatching, ProbePlan
from privateset.methods.text.screen import Screen
from privateset.methods.text.shared_terms import TERMS, TERMS_ARE_RELEASED, find_terms, terms_of
from privateset.methods.text.teacher.plan import teacher_plan
from privateset.methods.text.teacher.space import Whitening
from privateset.methods.text.teacher.training import PREFIX, Estimates, PriorKnowledge, TeacherTraining
from privateset.methods.text.vocabulary import MAX_PUBLIC_WORDS, public_words
from privateset.methods.text.word_pools import Candidates, choose_pools
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.probe import Probe
from privateset.models.text_head import TextReader, probe_layer
from privateset.models.textcnn import CNN_TOKENS
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.bar import bar
from privateset.system.errors import InputError
from privateset.system.labelling import Modality
from privateset.system.method_options import DistillOptions

DEFAULT_TOKENS = 10
TEACHER_SHARE = 0.15  # Of μ².
NO_EVIDENCE = (
    "The texts are words that stand in for the embeddings. Only those listed as terms in recipe.json were found in the "
    "records. The others were chosen from a public list for their effect on one encoder, and are no evidence of what "
    "any record says."
)

# The `fast` preset. The records' features are fixed, so it takes few steps, on all the units or on very many.
PROBE_STEPS = 80
PROBE_BATCH_SIZE = 16_384
PROBE_LEARNING_RATE_SCALE = 24  # The learning rate times the steps.
MAX_PROBE_LEARNING_RATE = 0.3
PROBE_BOUND = 0.5
PROBE_TEMPERATURE = 3.5
PROBE_MEAN_WEIGHT = 1.0

TextPlanT = TypeVar("TextPlanT", ProbePlan, CnnPlan)


def _check_options(setup: Setup, options: DistillOptions) -> None:
    if not setup.schema.labelling.columns:
        raise InputError("distill needs labels. Name their column with --label-column, or use generate.")
    if options.preset == "pretrained":
        raise InputError("The data is text, which always goes through a pretrained --model. Leave out --preset.")
    if options.prior != "pixels" or options.shared_augment or options.arch not in (None, "convnet"):
        raise InputError("The data is text, and --prior, --arch and --shared-augment are for images. Leave them out.")


class TextMatching(Distillation[DistillOptions, TextPlanT]):
    """What the two presets share. The lists of `--block` and `--allow` must have been read from their files."""

    modality = Modality.TEXT
    titles: ClassVar = {STEPS: "Matching"}
    default_max_tokens: ClassVar[int]
    advice: ClassVar[str]
    screen: Screen

    def __init__(self, setup: Setup, options: DistillOptions) -> None:
        _check_options(setup, options)
        options = replace(options, describe=used_descriptions(options.describe, setup.schema.labelling))
        super().__init__(setup, options)
        self._sample_tokens = options.tokens or DEFAULT_TOKENS
        self._max_tokens = options.max_tokens or self.default_max_tokens
        self._model = TextEncoder(options.model, setup.device, pooling=setup.pooling)
        longest = max(self._max_tokens, self._sample_tokens) + self._model.specials
        self._model.check_room(longest, "Lower --max-tokens or --tokens.")
        self._model.check_has_words()
        self._reader = TextReader(self._model, self._max_tokens, window=self._max_tokens)
        self._class_texts = class_texts(setup.schema.labelling, options.describe)

        self.encoder = self._rows_of
        published = [*setup.schema.classes, *(options.describe or {}).values()]
        self.screen = Screen(options.block or (), options.allow or (), public=published)
        sample_values = (self._sample_tokens + self._model.specials) * self._model.table.shape[1]
        self.learnt_values = len(self.labels) * sample_values

    @abstractmethod
    def _rows_of(self, texts: list[str]) -> Tensor:
        """The records as the preset's query takes them. The last columns are their features, for the teacher."""

    @abstractmethod
    def _objective(self, plan: TextPlanT) -> Objective: ...

    def _prior_knowledge(self, samples: Tensor) -> PriorKnowledge:
        """A class is likely to lie near its name or description."""
        return PriorKnowledge(1.0, Whitening.none(self._model.width), self._reader.features(self._class_texts)[None])

    @abstractmethod
    def _decode(self, samples: Tensor, terms: Sequence[str], public: Sequence[str]) -> list[str]:
        """A text for each sample, from the `terms` that were found in the records and from the `public` words."""

    def flags(self) -> dict[str, Any]:
        return self.options.flags() | {
            "model": f"{self._model.name} {self._model.fingerprint}",
            "pooling": self._model.pooling,
            "weights": self._model.weights_fingerprint,
            "tokens": self._sample_tokens,
            "max_tokens": self._max_tokens,
            "describe": self.options.describe,
        }

    def run(self, plan: TextPlanT, private_data: PrivateData, state: State) -> Iterator[str]:
        yield from find_terms(private_data, state, self.screen)
        kept = {name: value for name, value in state.items() if name == TERMS} | prefixed(PREFIX, under(PREFIX, state))
        loop = MatchingLoop(private_data, self._objective(plan), self.setup.seed, checkpoint=state)
        yield from run_loop(loop, state, keep=kept)
        state[SAMPLES] = loop.samples()
        if plan.teacher is not None:
            known = self._prior_knowledge(state[SAMPLES])
            yield from TeacherTraining(private_data, plan.teacher, known, self.setup.schema, state).run()

    def finish(self, plan: TextPlanT, state: State) -> MethodOutput:
        samples = state[SAMPLES]
        # A resumed run may block more than the stopped one did.
        terms = [term for term in terms_of(state) if self.screen.passes(term)]
        texts = self._decode(samples, terms, ordinary_words(self._model, self.screen))
        settings = plan.to_json() | self._model.settings() | {"terms": terms, "describe": self.options.describe}
        teacher = {}
        if plan.teacher is not None:
            teacher = Estimates.of(state).weights(multi_label=False)
            candidates = Candidates(
                terms,
                public=public_words(self._model)[:MAX_PUBLIC_WORDS],
                class_features=self._model.of_embeddings(samples).unflatten(0, (-1, self.options.spc)).mean(1),
                units=sum(plan.teacher.class_sizes),
            )
            settings["teacher_encoders"] = [self._reader.settings()]
            settings["word_pools"] = choose_pools(candidates, self._reader, teacher["head.weight"], self.screen)
        return MethodOutput(
            settings,
            x=self._model.framed(samples),
            y=self.labels,
            texts=[self.screen.cleaned(text) for text in texts],
            models=[self._model.label],
            max_tokens=self._max_tokens,
            advice=f"{self.advice}: README.md has the code",
            public=TERMS_ARE_RELEASED if terms else {},
            teacher=teacher,
            warnings=[NO_EVIDENCE],
        )

    def _seconds_per_step(self, plan: TextPlanT, record: Tensor, max_records: int) -> float:
        batch_size = math.ceil(plan.expected_batch_size)
        records = min(batch_size, max_records)
        loop = MatchingLoop(self.setup.stand_in(records, {STEPS: 2}, record), self._objective(plan), seed=0)
        return loop.seconds_per_step() * batch_size / records


class FastTextMatching(TextMatching[ProbePlan]):
    """The `fast` preset, whose queries see each record's pooled features."""

    plan_type = ProbePlan
    default_max_tokens = READ_TOKENS
    advice = "logistic regression on the encoder's pooled features"

    def _rows_of(self, texts: list[str]) -> Tensor:
        return self._model.features(texts, self._max_tokens)

    def plan(self, size: PublicSize, eps: float, delta: float) -> ProbePlan:
        batch_size = min(self.options.batch_size or PROBE_BATCH_SIZE, size.units)
        steps = self.options.steps or PROBE_STEPS
        counts = [max(count, size.noise) for count in size.by_class]
        return ProbePlan(
            preset="fast",
            spc=self.options.spc,
            steps=steps,
            sample_rate=batch_size / size.units,
            expected_batch_size=batch_size,
            learning_rate=min(MAX_PROBE_LEARNING_RATE, PROBE_LEARNING_RATE_SCALE / steps),
            bound=PROBE_BOUND,
            prior="tokens",
            tokens=self._sample_tokens,
            temperature=PROBE_TEMPERATURE,
            mean_weight=PROBE_MEAN_WEIGHT,
            class_shares=tuple(count / sum(counts) for count in counts),
            teacher=teacher_plan(self.setup, size, eps, delta, TEACHER_SHARE, has_start=True),
        )

    def _objective(self, plan: ProbePlan) -> Objective:
        return ProbeMatching(plan, self._model, self._class_texts)

    def _prior_knowledge(self, samples: Tensor) -> PriorKnowledge:
        """The teacher starts from the samples' probe, at which the steps have matched the records' gradient."""
        probe = Probe.fitted(self._model.of_embeddings(samples), self.labels, len(self._class_texts))
        weight, bias = probe_layer(probe)
        return replace(super()._prior_knowledge(samples), layer=(PROBE_TEMPERATURE * weight, PROBE_TEMPERATURE * bias))

    def _decode(self, samples: Tensor, terms: Sequence[str], public: Sequence[str]) -> list[str]:
        with bar("Decoding", self.options.spc * self._sample_tokens, self.setup.progress) as progress:
            decoder = GreedyDecoder(self._model, samples, len(self.setup.schema.classes), terms, public)
            return decoder.decode(on_word=progress.update)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        plan = self.plan(size, self.setup.budget.epsilon, self.setup.budget.delta)
        seconds_per_step = self._seconds_per_step(plan, torch.ones(self._model.width), PROBE_BATCH_SIZE)
        # Decoding takes about as long as the usual number of steps.
        return estimate_for(plan, self.setup, (plan.steps + PROBE_STEPS) * seconds_per_step)


class PaperTextMatching(TextMatching[CnnPlan]):
    """The `paper` preset, whose queries see each record's token ids."""

    plan_type = CnnPlan
    default_max_tokens = CNN_TOKENS
    advice = "a text CNN, from scratch"

    def _rows_of(self, texts: list[str]) -> Tensor:
        tokens = self._model.tokens(texts, self._max_tokens)
        return torch.cat([tokens.float(), self._model.of_tokens(tokens)], dim=1)

    def plan(self, size: PublicSize, eps: float, delta: float) -> CnnPlan:
        published = replace(paper_plan(self.options, size), prior="tokens")
        teacher = teacher_plan(self.setup, size, eps, delta, TEACHER_SHARE)
        return CnnPlan(**vars(published), tokens=self._sample_tokens, teacher=teacher)

    def _objective(self, plan: CnnPlan) -> Objective:
        return CnnMatching(plan, self._model, len(self.setup.schema.classes), self._max_tokens)

    def _decode(self, samples: Tensor, terms: Sequence[str], public: Sequence[str]) -> list[str]:
        return nearest_words(self._model, samples, public)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        plan = self.plan(size, self.setup.budget.epsilon, self.setup.budget.delta)
        word_ids, _ = self._model.words
        seconds_per_step = self._seconds_per_step(plan, word_ids[: self._max_tokens].int(), MAX_REHEARSAL_RECORDS)
        return estimate_for(plan, self.setup, plan.steps * seconds_per_step)
