"""The server's own copies of registered bundles."""

import json
import re
import shutil

import pytest

from ctrflow import InputError
from ctrflow.bundle.format.manifest import bundle_digest
from ctrflow.registry.reference import parse_model
from ctrflow.serving.rollout.bundle_copies import BundleCopies
from ctrflow.serving.runtime.commands import ModelSet, ModelVersion


def make_newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


def test_what_a_newer_server_left_is_refused_by_name_and_not_deleted(built, tmp_path, caplog):
    copies = BundleCopies(parse_model("ads"))
    champion = ModelVersion(name="ads", version="1", folder=copies.take(built.bundle))
    copies.keep_only(ModelSet(champion=champion))
    assert copies.last_good() == champion
    make_newer(champion.folder.parent / "last-good.json")
    assert copies.last_good() is None
    assert "last-good.json has format 99" in caplog.text

    source = shutil.copytree(built.bundle, tmp_path / "newer")
    make_newer(source / "manifest.json")
    theirs = shutil.copytree(source, champion.folder.parent / bundle_digest(source))
    with pytest.raises(InputError, match="has format 99"):
        copies.take(source)
    assert (theirs / "model.onnx").exists()
    copies.keep_only(ModelSet(champion=champion))


def test_a_damaged_bundle_is_reported_under_its_own_path_and_leaves_no_copy(built, tmp_path, home):
    source = shutil.copytree(built.bundle, tmp_path / "damaged")
    (source / "model.onnx").write_bytes(b"damaged")
    with pytest.raises(InputError, match=re.escape(f"{source} is damaged: model.onnx fails its checksum")):
        BundleCopies(parse_model("ads")).take(source)
    assert not list(home.rglob("manifest.json"))
