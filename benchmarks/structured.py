"""Whether replies under a schema are valid, what a schema costs, and what its forced tokens gain.

python -m benchmarks.structured MODEL [--weights int8] [--replies 1000] [--repeats 7]

Each timed reply is made twice in turns: under its schema, and with no schema but steered to the same tokens.
"""

import argparse
import json
from collections import Counter
from statistics import median
from time import perf_counter

import jsonschema

import tensorlift
from benchmarks.schemas import random_schema
from benchmarks.tables import header, row
from tensorlift.decoding.batch import as_finished, batch_scheduler
from tensorlift.decoding.generation import Generation
from tensorlift.decoding.options import Options
from tensorlift.decoding.sampling import Sampler
from tensorlift.decoding.scheduler import Scheduler

INVOICE = (
    "Invoice 4471 was issued on 3 March 2024 to Harbour Cycles of Bergen, Norway, for 12 wheels. "
    "The total is 1840 euros, and it has been paid. Extract the invoice as JSON."
)
FIELDS = {
    "invoice_number": {"type": "integer", "minimum": 0, "maximum": 99999},
    "customer_name": {"type": "string", "maxLength": 40},
    "customer_city": {"type": "string", "maxLength": 20},
    "customer_country": {"type": "string", "maxLength": 20},
    "item_count": {"type": "integer", "minimum": 0, "maximum": 999},
    "total_amount": {"type": "integer", "minimum": 0, "maximum": 99999},
    "currency": {"enum": ["EUR", "USD", "NOK"]},
    "is_paid": {"type": "boolean"},
}
STORY = {"type": "object", "properties": {"story": {"type": "string", "minLength": 600}}, "required": ["story"]}
NUMBERS = {"type": "array", "items": {"type": "number"}, "minItems": 100}
CASES = {
    "A long string": ("Write a long story about a lighthouse, as JSON.", STORY),
    "A list of numbers": ("List a hundred measurements, as JSON.", NUMBERS),
    "An extraction": (INVOICE, {"type": "object", "properties": FIELDS, "required": list(FIELDS)}),
}


def asking(text):
    return [{"role": "user", "content": text}]


def validity(model, replies):
    def decoder(seed):
        options = Options(max_tokens=160, temperature=1.0, seed=seed, schema=random_schema(seed))
        return seed, model.request(asking("Describe a product as JSON."), options).decoder()

    counts = Counter()
    for seed, reply in as_finished(batch_scheduler(model.engine, model.modes.pacers), map(decoder, range(replies))):
        if isinstance(reply, Exception):
            raise reply
        if reply.finish_reason == "length":
            counts["cut off"] += 1
            continue
        checker = jsonschema.Draft202012Validator(random_schema(seed), format_checker=jsonschema.FormatChecker())
        problem = next(checker.iter_errors(json.loads(reply.text)), None)
        counts["invalid" if problem else "valid"] += 1
        if problem:
            print(f"Seed {seed}: {problem.message} in {reply.text}")
    print(", ".join(f"{counts[name]} {name}" for name in ("valid", "invalid", "cut off")), end="\n\n", flush=True)


class Replaying(Sampler):
    """Does all the work of a plain draw, and then gives the token that it is told to."""

    def __init__(self, sampling, tokens):
        super().__init__(sampling)
        self._tokens = iter(tokens)

    def pick(self, logits, position):
        super().pick(logits, position)
        return next(self._tokens)


def unconstrained(model, prompt, options, tokens):
    request = model.request(prompt, Options(**options))
    decoder = request.decoder()
    decoder._sampler = Replaying(request.sampling, [*tokens, min(model.stop_ids)])
    return Generation(Scheduler(model.engine, model.modes.pacers), decoder).result()


def speed(model, repeats):
    print(header(["Reply", "Temperature", "Tokens", "Passes", "Cost of a pass", "Speed of the reply"]))
    for name, (text, schema) in CASES.items():
        for temperature in 0.0, 0.7:
            options = {"max_tokens": 128, "temperature": temperature, "seed": 0, "decode": "causal"}
            costs, gains = [], []
            for _ in range(repeats):
                shaped = model.generate(asking(text), schema=schema, **options)
                plain = unconstrained(model, asking(text), options, shaped.token_ids)
                assert plain.text == shaped.text
                gains.append(gain := plain.timings.decode_seconds / shaped.timings.decode_seconds)
                costs.append(plain.timings.decode_steps / shaped.timings.decode_steps / gain)
            counts = map(str, (temperature, len(shaped.token_ids), shaped.timings.decode_steps))
            print(row([name, *counts, f"{median(costs):.2f}", f"{median(gains):.2f}"]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--replies", type=int, default=1000, help="to check against their schemas")
    parser.add_argument("--repeats", type=int, default=7, help="of each timed reply")
    arguments = parser.parse_args()
    model = tensorlift.load(arguments.model, arguments.weights, threads=arguments.threads)
    started = perf_counter()
    model.generate("A", 1, regex="a")
    print(f"The first grammar took {perf_counter() - started:.2f} s.\n")
    if arguments.replies:
        validity(model, arguments.replies)
    if arguments.repeats:
        speed(model, arguments.repeats)
