"""What the command line says to a user who has mixed things up."""

import pytest

from tests import processes


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".ctrflow").mkdir()
    (tmp_path / "logs").mkdir()
    (tmp_path / "ads.yaml").write_text("name: ads")
    return tmp_path


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("run ads.yml", 'ads.yaml"?'),
        ("score ads", 'ads.yaml"'),
        ("rollback ads 1", "ctrflow promote ads 1"),
    ],
)
def test_the_likely_meaning_is_named(project, words, hint):
    done = processes.ctrflow(*words.split(), cwd=project)
    assert done.returncode == 2 and hint in done.stderr


def test_a_home_beside_the_config_is_not_passed_over_in_silence(project, monkeypatch):
    def warns(config, folder):
        return f"and not {project / '.ctrflow'}" in processes.ctrflow("monitor", config, cwd=folder).stderr

    assert not warns("../ads.yaml", project / "logs")
    monkeypatch.delenv("CTRFLOW_HOME")
    assert warns("../ads.yaml", project / "logs")
    assert not warns("ads.yaml", project)
