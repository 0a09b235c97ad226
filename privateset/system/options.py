"""The values that flags can take. It imports nothing, so that `--help` can list them at once."""

PRESETS = ("fast", "paper")
PRIORS = ("pixels", "generator")
DISTANCES = ("rows", "cosine", "squared")
# Each generator, with the keywords of `generate` that are its own.
_WRITING = ("model", "template", "max_tokens", "temperature")
GENERATORS = {
    "merf": (),
    "finetune": (*_WRITING, "epochs", "batch_size", "prompt_variance", "guidance"),
    "evolve": (*_WRITING, "endpoint", "timeout", "encoder", "rounds", "variations", "variation", "selection"),
}
VARIATIONS = ("blanks", "paraphrase")
SELECTIONS = ("top", "resample")
BASELINES = ("dpsgd", "merf")
LEARNERS = {"replay": "Private replay", "dpsgd": "DP-SGD", "merf": "DP-MERF replay"}
PROTOCOLS = ("quick", "paper", "dsa")
TEXT_ARCHS = ("probe", "textcnn", "transformer")
EXPORTS = ("images", "csv", "idx", "pt")
SCHEDULES = ("uniform", "time", "step", "exponential", "polynomial", "validation")
BATCHINGS = ("poisson", "shuffle")
MOST_EPOCHS = 1000
AUDITED = ("distill", "publish", "finetune", "evolve", "merf")
