"""The `pretrained` preset: noised statistics of public encoders' features, and images that are made to match them."""
