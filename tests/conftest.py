import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from ctrflow.environment import disable_telemetry, skip_full_collections

# Triton reads this when a kernel is defined. With a GPU, the same tests run compiled.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Tests never touch a developer's own servers.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "CTRFLOW_STORE"):
    os.environ.pop(name, None)
disable_telemetry()
skip_full_collections()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files whose tests take minutes go first, so that no core is left with one at the end."""
    first = ("stack/", "flows/", "infra/", "test_packaging", "test_demo", "serving/", "training/")
    items.sort(key=lambda item: [*(part in item.location[0] for part in first), True].index(True))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CTRFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def _build(tmp_path_factory, **changes):
    from tests.synthetic import build, click_log

    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return build(folder, click_log(), cache={"enabled": True}, **changes)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """One trained bundle, with the stages behind it. Tests must not change it."""
    return _build(tmp_path_factory)


@pytest.fixture(scope="session")
def every_operator(tmp_path_factory):
    """A second bundle, with other scores and one more column, the time. NVTabular fits it if installed."""
    from tests.synthetic import EVERY_OPERATOR, NVTABULAR_IF_INSTALLED

    return _build(tmp_path_factory, features=EVERY_OPERATOR | NVTABULAR_IF_INSTALLED, train={"epochs": 1})


@pytest.fixture
def on_triton(monkeypatch):
    """Compiled on a GPU, and interpreted elsewhere."""
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    if torch.cuda.is_available():
        return {"backend": "triton", "device": "cuda"}
    from ctrflow.kernels.embedding import lookup_order
    from ctrflow.kernels.embedding.triton import tiles

    # With these, a batch that the interpreter can afford spans several tiles, passes and turns.
    monkeypatch.setattr(lookup_order, "TILE", 128)
    monkeypatch.setattr(tiles, "MAX_DIGIT_BITS", 6)
    monkeypatch.setattr(tiles, "PROGRAMS", 8)
    monkeypatch.setattr(tiles, "MAX_CHUNK", 64)
    monkeypatch.setattr(tiles, "FOLD", 4)
    monkeypatch.setattr(tiles, "LONG_BAG", 16)
    monkeypatch.setattr(tiles, "LONG_PROGRAMS", 3)
    return {"backend": "triton", "device": "cpu"}


@pytest.fixture(scope="session")
def news(tmp_path_factory):
    """A bundle with live features, which was trained on the first of `tests.news.DAYS`."""
    from tests.news import DAYS, build_news

    folder = tmp_path_factory.mktemp("news")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return build_news(folder, DAYS[0])


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A bundle with three labels, and a vector from a side table."""
    from tests.videos import build_videos, video_log

    folder = tmp_path_factory.mktemp("videos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTRFLOW_HOME", str(folder / "home"))
        return build_videos(folder, video_log())


@pytest.fixture(scope="module")
def postgres():
    """The URL of a real PostgreSQL database."""
    from tests.tables import warehouse

    with warehouse() as url:
        yield url
