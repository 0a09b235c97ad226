"""How many images a transfer set has. `expand` and the code in a release's README both follow this."""

from torch import Tensor

from privateset.system.options import ENCODER_SIZE

# A student gains about two points with each doubling. The default encoders label this many in a minute on two cores.
DEFAULT_IMAGES = 2000
MIN_DEFAULT_IMAGES = 500
# In all the images together, which are 1 GB and 2 GB as float32.
DEFAULT_PIXELS = 2**28
MAX_PIXELS = 2**29
VIEWS_AT_ONCE = 100


def default_images(samples: Tensor, encoder_side: int) -> int:
    """Fewer if the encoders see more pixels, or the images are large, but always all the `samples` (N, C, H, W)."""
    by_time = DEFAULT_IMAGES * ENCODER_SIZE**2 // max(encoder_side, ENCODER_SIZE) ** 2
    by_memory = DEFAULT_PIXELS // samples[0].numel()
    return max(len(samples), min(max(by_time, MIN_DEFAULT_IMAGES), by_memory))


def max_images(samples: Tensor) -> int:
    return max(len(samples), MAX_PIXELS // samples[0].numel())
