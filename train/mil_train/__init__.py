"""Features, cohorts, backbones, methods and evaluation. `mil_train.run` is the way in; see docs/training.md."""
