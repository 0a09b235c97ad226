"""What the usual names of folders, tables and files stand for."""

import re

# The split that each usual name of a folder or a table stands for.
SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
# The name of a folder that only divides a download.
PART_FOLDER = re.compile(r"(?i)(.*[-_ ])?(part|batch|chunk|shard|fold|images)[-_ ]?\d+")
# The part of a path that marks a mask: an ending of the file's name, or a folder below the class's.
MASK = re.compile(
    r"(?i)[-_ .](?:mask|seg|segmentation|gt)(?:[-_]?\d+)?(?=\.\w+(?:\.gz)?$)|(?<=/)(?:masks?|segmentations?)/"
)
