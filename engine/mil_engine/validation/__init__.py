"""Judging a model on labelled slides, for training and for `mil-validate`. It needs the `validate` extra."""
