"""`distill` on images, under the `fast` and `paper` presets."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Self, TypeVar

from privateset.methods.auditing import AUDIT_BATCH_SIZE, AUDIT_STEPS, AuditCase, AuditKit
from privateset.methods.distillation import Distillation
from privateset.methods.matching.fast import LastLayerMatching
from privateset.methods.matching.loop import MAX_REHEARSAL_RECORDS, SAMPLES, MatchingLoop, estimate_for
from privateset.methods.matching.paper import WholeGradientMatching
from privateset.methods.matching.planning import PAPER_STEPS_PER_ROUND, fast_plan, image_paper_plan
from privateset.methods.matching.plans import START, STEPS, FastPlan, ImagePaperPlan
from privateset.methods.matching.start import Start
from privateset.methods.matching.textures import Textures
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.state import State, Tensors, run_loop
from privateset.models import generator
from privateset.models.architecture import Architecture, architectures
from privateset.privacy.isolation import check_network
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.devices import seeded
from privateset.system.method_options import MatchingOptions

ImagePlanT = TypeVar("ImagePlanT", FastPlan, ImagePaperPlan)


def image_loop(
    plan: FastPlan | ImagePaperPlan,
    private_data: PrivateData,
    archs: Sequence[Architecture],
    seed: int = 0,
    checkpoint: Tensors | None = None,
) -> MatchingLoop:
    """The matching loop, with the objective and the start of the plan's preset."""
    shape = private_data.shape
    classes = len(private_data.classes)
    if isinstance(plan, FastPlan):
        last_layer = LastLayerMatching(plan, archs, shape, classes, private_data.device, private_data.team)
        return MatchingLoop(private_data, last_layer, seed, Start(plan, shape), checkpoint)
    whole_gradient = WholeGradientMatching(plan, archs, shape, classes, private_data.device)
    return MatchingLoop(private_data, whole_gradient, seed, checkpoint=checkpoint)


class ImageMatching(Distillation[MatchingOptions, ImagePlanT]):
    """What the two presets share. The steps take the networks of `--arch` in turn."""

    titles: ClassVar = {START: "Clustering", STEPS: "Matching"}

    def __init__(self, setup: Setup, options: MatchingOptions) -> None:
        super().__init__(setup, options)
        self._archs = architectures(options.arch or "convnet")
        self._arch_names = [arch.name for arch in self._archs]
        self.learnt_values = len(self.labels) * math.prod(setup.schema.shape)
        if options.prior == "generator":
            self.learnt_values += generator.max_weights(len(setup.schema.classes))

    def flags(self) -> dict[str, Any]:
        return self.options.flags() | {"arch": [arch.label for arch in self._archs]}

    def run(self, plan: ImagePlanT, private_data: PrivateData, state: State) -> Iterator[str]:
        loop = image_loop(plan, private_data, self._archs, self.setup.seed, state)
        yield from run_loop(loop, state)
        state[SAMPLES] = loop.samples()

    def finish(self, plan: ImagePlanT, state: State) -> MethodOutput:
        settings = self._settings_in_use(plan, state) | {"arch": self._arch_names}
        return MethodOutput(settings, state[SAMPLES].cpu(), self.labels)

    @abstractmethod
    def _settings_in_use(self, plan: ImagePlanT, state: State) -> dict[str, Any]:
        """The plan's fields that had an effect, for `recipe.json`."""

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Try the start, and time a step with each network. A user's network is first checked for leaks."""
        setup = self.setup
        plan = self.plan(size, setup.budget.epsilon, setup.budget.delta)
        if isinstance(plan, FastPlan) and plan.start_rounds:
            rounds = image_loop(plan, setup.stand_in(2, {START: 2}), self._archs).run()
            list(islice(rounds, 2))

        batch_size = math.ceil(plan.expected_batch_size * records_per_unit)
        records = min(batch_size, MAX_REHEARSAL_RECORDS)
        seconds = [self._seconds_per_step(plan, arch, records) for arch in self._archs]
        seconds_per_step = sum(seconds) / len(seconds) * batch_size / records
        return estimate_for(plan, setup, plan.steps * seconds_per_step)

    def _seconds_per_step(self, plan: ImagePlanT, arch: Architecture, records: int) -> float:
        setup = self.setup
        classes = len(setup.schema.classes)
        with arch.wrapping_errors(), seeded(setup.device, "rehearsal"):
            check_network(arch, setup.schema.shape, classes)
            arch.check_varies(setup.schema.shape, classes)
            return image_loop(plan, setup.stand_in(records, {STEPS: 2}), [arch]).seconds_per_step()


class FastMatching(ImageMatching[FastPlan]):
    """The `fast` preset. The samples of a task must also tell their classes from others, which the run never sees."""

    plan_type = FastPlan

    def __init__(self, setup: Setup, options: MatchingOptions, is_task: bool = False) -> None:
        super().__init__(setup, options)
        self._is_task = is_task

    @classmethod
    def for_tasks(cls, setups: Sequence[Setup], options: MatchingOptions) -> list[Self]:
        return [cls(setup, options, is_task=True) for setup in setups]

    def plan(self, size: PublicSize, eps: float, delta: float) -> FastPlan:
        return fast_plan(self.options, self.setup, size, eps, delta, self._is_task)

    def _settings_in_use(self, plan: FastPlan, state: State) -> dict[str, Any]:
        unused = []
        if "convnet" not in self._arch_names:
            unused += ["life", "trained", "blur", "pooled"]
        if self._arch_names != ["convnet"]:
            unused += ["mlp_weight"]
        if plan.prior == "generator":
            unused += ["colour", "smoothing"]
        settings = {name: value for name, value in plan.to_json().items() if name not in unused}
        settings["textures"] = Textures.saved_in(state) is not None
        return settings

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        return AuditCase({"spc": 1, "steps": AUDIT_STEPS, "batch_size": AUDIT_BATCH_SIZE, "arch": "convnet"})


class PaperMatching(ImageMatching[ImagePaperPlan]):
    """The `paper` preset: the published algorithm with the published settings."""

    plan_type = ImagePaperPlan
    needs_class_sizes = False

    def plan(self, size: PublicSize, eps: float, delta: float) -> ImagePaperPlan:
        return image_paper_plan(self.options, size)

    def _settings_in_use(self, plan: ImagePaperPlan, state: State) -> dict[str, Any]:
        return plan.to_json()

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        # The canaries' whole gradients at one network overlap too much for a sure attack, so it needs several networks.
        steps = AUDIT_STEPS * PAPER_STEPS_PER_ROUND
        return AuditCase({"spc": 1, "steps": steps, "batch_size": AUDIT_BATCH_SIZE, "arch": "mlp"})
