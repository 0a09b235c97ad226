"""The models that the methods use: image classifiers, frozen encoders and language models.

This package also holds what surrounds them: loading from the hub, augmentation, and training without privacy. Nothing
here spends budget or draws privacy noise. A model that is shown records must compute each record's output from that
record alone, because clipping bounds a unit's contribution only if the other units' outputs stay as they were.
"""
