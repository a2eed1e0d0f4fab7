"""The simplest thing that could do the job: a logistic regression on each slide's mean features."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mil_engine.validation.predictions import Prediction
from mil_train.cohort.splits import hide_labels


def regression_control(store, training, testing, task, config):
    """Predictions for `testing`, from the labels that `config` would show to a network."""

    def means(slides):
        return np.stack([store.moments[slide.source].mean for slide in slides])

    shown = hide_labels(training, task, config.labelled_fraction, config.seed)
    shown = [slide for slide in shown if slide.label is not None]
    labels = [slide.label for slide in shown]
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=2000)),
        {"logisticregression__C": [0.001, 0.01, 0.1, 1]},
        scoring="neg_log_loss",
        cv=StratifiedKFold(min(5, *np.bincount(labels)), shuffle=True, random_state=config.seed),
    )
    found = search.fit(means(shown), labels).predict_proba(means(testing))
    return [Prediction(slide, p, int(p.argmax()), np.empty(0), None) for slide, p in zip(testing, found, strict=True)]
