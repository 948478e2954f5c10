"""`generate_many` beside a loop over `generate`, on short chat prompts, in turns.

python benchmarks/batching.py MODEL [--weights int8] [--prompts 200] [--max-tokens 32]
"""

import argparse
from itertools import islice, product
from time import perf_counter

import tensorlift

ASKS = (
    *("Describe", "Write a riddle about", "Name three uses of", "Tell a child about", "Write a poem about"),
    *(
        "Give one fact about",
        "Tell a joke about",
        "Write a slogan for",
        "Ask a question about",
        "Sum up",
    ),
)
THINGS = "bridges tea glaciers bees violins maps lighthouses rice comets clocks paper wolves salt trains glass kites"
TOPICS = (*THINGS.split(), "deserts", "bread", "magnets", "rivers")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    model = tensorlift.load(arguments.model, arguments.weights)
    pairs = islice(product(TOPICS, ASKS), arguments.prompts)
    prompts = [[{"role": "user", "content": f"{ask} {topic}."}] for topic, ask in pairs]
    model.generate_many(prompts[:4], max_tokens=4)
    for _ in range(arguments.repeats):
        started = perf_counter()
        together = model.generate_many(prompts, max_tokens=arguments.max_tokens)
        batched = perf_counter() - started
        alone = [model.generate(prompt, arguments.max_tokens) for prompt in prompts]
        looped = perf_counter() - started - batched
        assert [x.token_ids for x in together] == [x.token_ids for x in alone]
        tokens = sum(len(x.token_ids) for x in alone)
        print(
            f"{tokens} tokens: {batched:.1f} s batched, {looped:.1f} s in a loop, {looped / batched:.2f}×", flush=True
        )
