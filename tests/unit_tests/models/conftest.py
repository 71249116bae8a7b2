import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where merged models go. No name is looked up on the Hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets" / "forge" / "models"


@pytest.fixture
def model(tiny_model, tmp_path):
    """A tiny model's folder that the test may change."""
    return Path(shutil.copytree(tiny_model(), tmp_path / "base"))
