"""`publish`: a classifier trained with DP-SGD, and its form as a release."""
