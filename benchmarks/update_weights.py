"""The time of `update_weights` beside that of a first load, and whether it gives the bits of a fresh load.

python benchmarks/update_weights.py MODEL
"""

import argparse
import os
import sys
import tempfile
import time
from statistics import median

import numpy as np

import tensorlift
from tensorlift.checkpoint.source import locate

ROUNDS = 5
IDS = list(range(10, 74))


def logits(model: tensorlift.Model) -> np.ndarray:
    return model.sequence().commit(IDS, all_logits=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    options = parser.parse_args()
    folder = locate(options.model).folder

    # A first load imports these. A trainer has done so already, so the ratio is given both ways.
    started = time.perf_counter()
    import torch
    from small_models import perturbed
    from transformers import AutoModelForCausalLM

    imports = time.perf_counter() - started
    module = AutoModelForCausalLM.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TENSORLIFT_CACHE"] = os.path.join(scratch, "cache")
        started = time.perf_counter()
        model = tensorlift.load(folder, options.weights)
        first_load = time.perf_counter() - started
        before = logits(model)

        torch.manual_seed(0)
        updates = []
        for _ in range(ROUNDS):
            state_dict = perturbed(module, noise=1e-3).state_dict()
            started = time.perf_counter()
            model.update_weights(state_dict)
            updates.append(time.perf_counter() - started)

        module.save_pretrained(trained := os.path.join(scratch, "trained"))
        after, fresh = logits(model), logits(tensorlift.load(trained, options.weights))

    print(f"first load: {imports + first_load:.2f} s, of which imports {imports:.2f} s")
    for name, seconds in ("first update", updates[0]), ("later updates, median", median(updates[1:])):
        ratios = f"ratio {seconds / (imports + first_load):.3f}, or {seconds / first_load:.3f} without imports"
        print(f"{name}: {seconds:.2f} s, {ratios}")
    if np.array_equal(after, before) or not np.array_equal(after, fresh):
        sys.exit("the updated model does not have the bits of a fresh load")
    print("the updated model has the bits of a fresh load")


if __name__ == "__main__":
    main()
