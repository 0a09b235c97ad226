"""A query whose answer is noise alone."""

import torch

from privateset.privacy.query import Query, Vectors


def zeros_query(parts, mechanism):
    """A query to which every record adds zero in each of `parts`."""

    def vectors(batch):
        return [Vectors(torch.zeros_like(batch.y), batch.x.new_zeros(len(batch.y), part.shape[1])) for part in parts]

    return Query(parts, vectors, mechanism)
