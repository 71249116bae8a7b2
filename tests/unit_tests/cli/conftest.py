import pytest

from forge.cli import main


@pytest.fixture
def forge(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Gives all that it printed, having checked its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTRIBUTED_BACKEND", "local")

    def run(*words, status=0):
        returned = main([str(word) for word in words])
        output = "".join(capsys.readouterr())
        assert returned == status, output
        return output

    return run
