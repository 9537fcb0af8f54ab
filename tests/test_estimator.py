import numpy as np
import pytest
import skimage.data
import skimage.metrics
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from torch import nn

from compressai_runner import Estimator, InputError


def test_grid_search_finds_the_rate_that_learns():
    iris = load_iris()
    X, y = iris.data - iris.data.mean(0), iris.target_names[iris.target]
    model = nn.Linear(4, 3)
    untouched = model.weight.tolist()
    estimator = Estimator(model, nn.CrossEntropyLoss(), epochs=8)
    with pytest.raises(NotFittedError):
        clone(estimator).predict(X)
    search = GridSearchCV(estimator, {"lr": [1e-6, 0.1]}, cv=2, error_score="raise")
    order = np.random.default_rng(0).permutation(len(X))
    search.fit(X[order], y[order])
    assert search.best_params_ == {"lr": 0.1}
    assert (search.predict(X) == y).mean() > 0.9
    assert model.weight.tolist() == untouched


def test_the_score_is_the_negated_mean_loss():
    X = np.random.default_rng(0).normal(size=(21, 2))
    y = X @ [[1.0], [2.0]]
    linear = {"type": "torch.nn.Linear", "in_features": 2, "out_features": 1}
    estimator = Estimator(linear, nn.MSELoss(), epochs=2).fit(X, y)
    assert estimator.score(X, y) == pytest.approx(-mean_squared_error(y, estimator.predict(X)))


def test_val_size_holds_samples_out_and_scores_them_after_each_epoch():
    X = np.random.default_rng(0).normal(size=(20, 2))
    y = X @ [[1.0], [2.0]]
    _, X_held, _, y_held = train_test_split(X, y, test_size=0.25, random_state=0)
    estimator = Estimator(nn.Linear(2, 1), nn.MSELoss(), epochs=3).fit(X, y, val_size=0.25)
    assert len(scores := estimator.validation_scores_) == 3
    assert scores[-1] == pytest.approx(-mean_squared_error(y_held, estimator.predict(X_held)))
    spoilt = np.where(np.isin(y, y_held), 1e3, y)
    assert (clone(estimator).fit(X, spoilt, val_size=5).predict(X) == estimator.predict(X)).all()
    with pytest.raises(InputError, match="val_size: expected a share"):
        estimator.fit(X, y, val_size=20)


@pytest.mark.slow
def test_without_a_criterion_it_is_a_codec():
    X = skimage.data.coffee()[:64, :512].reshape(64, 8, 64, 3).transpose(1, 3, 0, 2)
    codec = Estimator({"type": "bmshj2018-factorized", "N": 8, "M": 8}, lr=3e-3, batch_size=4)
    brief, longer = (clone(codec).set_params(epochs=n).fit(X) for n in (1, 30))
    errors = [
        skimage.metrics.mean_squared_error(X, fitted.predict(X)) for fitted in (brief, longer)
    ]
    assert errors[1] < errors[0] / 2 and longer.score(X) > brief.score(X)
