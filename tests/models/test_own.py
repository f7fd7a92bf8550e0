import re
import sys

import pytest
import torch

from ctrflow import InputError
from ctrflow.config.schema import Config
from ctrflow.models.base import build_architecture
from ctrflow.models.batch import Fields
from ctrflow.training.custom import model_checks
from ctrflow.training.resolving import resolve_config
from tests.synthetic import settings

SOURCE = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, dense, sparse, dim, width=4):
        super().__init__()
        self.head = nn.Linear(dense + sparse * dim, 1)

    def forward(self, dense, vectors):
        x = torch.cat([dense, vectors.flatten(1)], 1)
        return self.head(x)
"""
FORWARD = "\n    def forward(self, dense, vectors):\n"
FIELDS = Fields(("price",), ("user", "city", "tags"))


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(model_checks, "check_custom_model", lambda *_: None)


def resolve(folder, files, **model):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    config = Config.model_validate(settings() | {"model": {"type": "mine:Net"} | model})
    return resolve_config(config, folder).model


@pytest.mark.parametrize(
    ("old", "new", "model", "message"),
    [
        ("", "", {"type": "mine.Net"}, "as module:Class"),
        ("", "", {"type": "mine.py:Net"}, "as module:Class"),
        ("", "", {"type": "dcn", "options": {"width": 2}}, "options has no effect on type dcn"),
        ("", "", {"type": "yours:Net"}, "there is no yours.py in"),
        ("", "", {"type": "random:Net"}, "a name of Python's own"),
        ("", "", {"type": "mine:Nets"}, 'mine has no "Nets". Did you mean "Net"?'),
        ("", "", {"hidden": [8]}, "go under model.options"),
        ("", "", {"options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ("import torch\n", "import torch, no_such\n", {}, "at mine.py line 1: ModuleNotFoundError"),
        ("class Net", "clas Net", {}, "SyntaxError: invalid syntax (mine.py, line 4)"),
        ("(self, dense, sparse, dim, width=4)", "(self, width)", {}, "is built as Net(dense, sparse, dim)"),
        ("Net(nn.Module)", "Net", {}, "must be an nn.Module"),
        ("super().__init__()", "pass", {}, "Net(dense, sparse, dim) failed, at mine.py line 7"),
        ("(self, dense, vectors)", "(self, x)", {}, "forward(dense [5, 1], vectors [5, 3, 32]) failed"),
        ("sparse * dim, 1)", "dim, 1)", {}, "at mine.py line 11: RuntimeError"),
        ("sparse * dim, 1)", "sparse * dim, 2)", {}, "For 5 rows it returned [5, 2]"),
        ("return self.head(x)", "return self.head(x), x", {}, "it returned a tuple"),
        ("dim, 1)", "dim, 1).requires_grad_(False)", {}, "no parameter to train"),
        ("self.head(x)", "self.head(x).detach()", {}, "a training step failed"),
        ("self.head(x)", "self.head(x.log())", {}, "returns NaN"),
        ("self.head(x)", "self.head(x.softmax(0))", {}, "changes with the other rows"),
        (
            FORWARD,
            f"        self.noise = torch.randn(1)\n{FORWARD}        dense = dense + self.noise\n",
            {},
            "new instance",
        ),
        ("self.head(x)", "self.head(x if x.sum() < 1e9 else -x)", {}, "the export to ONNX"),
    ],
)
def test_a_fault_is_found_before_training(tmp_path, old, new, model, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        resolve(tmp_path, {"mine.py": SOURCE.replace(old, new)}, **model)
    assert isinstance(caught.value, InputError) or "type" in model or "hidden" in model


@pytest.mark.usefixtures("unchecked")
def test_an_edit_to_any_imported_source_changes_the_key_and_the_code_that_runs(tmp_path):
    files = {
        "nets/__init__.py": "",
        "nets/mine.py": "from . import parts\n"
        + SOURCE.replace("self.head(x)", "x[:, 0] * 0 + parts.shift()"),
        "nets/parts.py": "def shift():\n    from shifts import SHIFT\n    return SHIFT",
        "shifts.py": "SHIFT = 1",
    }

    def run(folder, **changes):
        model = resolve(tmp_path / folder, files | changes, type="nets.mine:Net")
        return model.resolved.code, build_architecture(FIELDS, model).logits(
            torch.ones(1, 1), torch.ones(1, 96)
        ).item()

    first, edited = run("a"), run("a", **{"shifts.py": "SHIFT = 2"})
    assert (first[1], edited[1]) == (1, 2)
    assert first[0] != edited[0]
    assert run("b", **{"unrelated.py": "x = 1"}) == first


@pytest.mark.usefixtures("unchecked")
def test_an_installed_module_with_names_and_lazy_layers_under_autocast(tmp_path):
    source = SOURCE.replace("width=4", "names, width").replace("Linear(dense + sparse * dim, ", "LazyLinear(")
    source = source.replace("__init__()", "__init__(); self.given = names, width")
    source = source.replace("return", "self.seen = vectors; return")
    (site := tmp_path / "site").mkdir()
    (site / "installed_net.py").write_text(source)
    sys.path.append(str(site))
    config = resolve(tmp_path, {}, type="installed_net:Net", embedding_dim=2, options={"width": [7, "7"]})
    model = build_architecture(FIELDS, config)
    assert model.module.given == (FIELDS.sparse, [7, "7"])
    assert model.module.head.weight.shape == (1, 7)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.logits(torch.ones(1, 1), torch.arange(6).bfloat16()[None]).shape == (1, 1)
    torch.testing.assert_close(model.module.seen, torch.tensor([[[0.0, 1], [2, 3], [4, 5]]]))
