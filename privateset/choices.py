"""The values that flags can take. It imports nothing, so that `--help` can list them at once."""

PRESETS = ("fast", "paper")
PRIORS = ("pixels", "generator")
DISTANCES = ("rows", "cosine", "squared")
GENERATORS = ("merf",)
BASELINES = ("dpsgd", "merf")
LEARNERS = {"replay": "Private replay", "dpsgd": "DP-SGD", "merf": "DP-MERF replay"}
PROTOCOLS = ("quick", "paper", "dsa")
EXPORTS = ("images", "csv", "idx", "pt")
