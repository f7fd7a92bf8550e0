"""Two experiments on the shop's log, which the tests of this folder share and must not change."""

from types import SimpleNamespace

import pytest

import ctrflow
from tests.shop import shop_log

QUICK = {
    "model": {"hidden": [16], "embedding_dim": 4},
    "train": {"epochs": 3, "learning_rate": 0.01, "device": "cpu"},
    "evaluation": {"importance": False},
}


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """`full` has the roles that `init` guesses, with live features. `plain` has two labels."""
    home, frame = tmp_path_factory.mktemp("shop"), shop_log(1, 2, 3, 4, requests=600)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(home))
        full = ctrflow.fit({"data": {"label": "clicked"}} | QUICK, data=frame, progress=False)
        features = {
            "dense": ["price"],
            "categorical": {"item": None, "category": None, "position": None, "user": {"hash": 50}},
            "multi_hot": {"history": {"vocabulary": "item"}},
            "crosses": [["category", "position"]],
        }
        data = {"label": ["clicked", "bought"], "time": "timestamp"}
        config = QUICK | {"data": data, "features": features, "serving": {"tables": "int8"}}
        plain = ctrflow.fit(config, data=frame.to_pandas(), progress=False)
    return SimpleNamespace(home=home, frame=frame, full=full, plain=plain)


@pytest.fixture
def in_shop(shop, monkeypatch):
    """The same, with their home as the test's, so that their stages are reused."""
    monkeypatch.setenv("CTRFLOW_HOME", str(shop.home))
    return shop
