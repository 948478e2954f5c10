import gc
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import tiles
from tests.targets import TARGETS

# Tests run two at a time, and threads that spin while they wait would take the other's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

with suppress(ImportError):  # The kernels' tests run under an emulator without it.
    import torch

    # Triton reads this as it is imported, which PyTorch may do at any time.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("variations.txt").read_text().splitlines()
    variation = re.compile("|".join(line for line in lines if not line.startswith("#")))
    for item in items:
        if variation.search(item.nodeid):
            item.add_marker("variation")


def pytest_collection_finish():
    """The collector would otherwise scan all of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    if tiles.EMULATOR:
        tiles.install_emulator()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORLIFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TENSORLIFT_CPU", raising=False)
        yield


@pytest.fixture(params=TARGETS, scope="session")
def target(request):
    return TARGETS[request.param]


@pytest.fixture(scope="session")
def smollm_tokenizer_folder():
    from tensorlift.checkpoint.source import locate
    from tests.support import SMOLLM  # Imports torch, which the kernels' tests do without.

    return locate(SMOLLM).folder
