import io
import sys

import pytest
from transformers import AutoTokenizer

from tensorlift import cli
from tests.support import small_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory, smollm_tokenizer_folder):
    path = tmp_path_factory.mktemp("chatty [model]")
    small_model(vocab_size=49152, hidden_size=24, max_position_embeddings=100_000).save_pretrained(path)
    AutoTokenizer.from_pretrained(smollm_tokenizer_folder).save_pretrained(path)
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, stdin=b"", terminal=False):
        stream = io.TextIOWrapper(io.BytesIO(stdin))
        stream.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", stream)
        monkeypatch.setattr(sys, "argv", ["tensorlift", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
