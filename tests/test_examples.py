import re
import runpy
from pathlib import Path

from ctrflow.config.loading import load_config

ROOT = Path(__file__).parents[1]


def test_the_embeddings_example(capsys):
    runpy.run_path(str(ROOT / "examples/embeddings.py"))
    output = capsys.readouterr().out
    loss, fewer, before = map(float, re.findall(r"[\d.]+", output))
    assert loss < 0.2
    assert fewer < 0.6 * before
    assert "same sums: True" in output


def test_the_code_on_the_kernels_page_runs():
    names = {}
    exec(
        "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/kernels.md").read_text(), re.DOTALL)), names
    )
    assert names["out"].shape == (2, 24)
    assert not names["skipped"]


def test_the_configs_in_the_docs_load(tmp_path):
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    configs = re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)
    assert len(configs) >= 2
    for text in configs:
        (tmp_path / "c.yaml").write_text(text)
        assert load_config(tmp_path / "c.yaml").name == "ads"
