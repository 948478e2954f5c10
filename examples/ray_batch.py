"""Shards a batch job over a Ray cluster, or over this machine's cores.

    pip install "ray[data]"
    python examples/ray_batch.py HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl replies --workers 2

Each line of the input has a `prompt`. The output is a folder of JSON Lines files, in no order, whose rows are the
input's with `reply` and `error` added.
"""

import argparse
from pathlib import Path

import ray

import tensorlift


class Replier:
    """Ray makes one in each worker. The model travels as the way to load it, and not as its weights."""

    def __init__(self, model, **options):
        self.model, self.options = model, options

    def __call__(self, rows):
        chats = [[{"role": "user", "content": prompt}] for prompt in rows["prompt"]]
        errors = [self.error_of(chat) for chat in chats]
        good = [chat for chat, error in zip(chats, errors, strict=True) if not error]
        replies = iter(self.model.generate_many(good, **self.options))
        return rows | {"reply": ["" if error else next(replies).content for error in errors], "error": errors}

    def error_of(self, chat):
        """One bad prompt would make `generate_many` refuse them all."""
        try:
            self.model.prompt_ids(chat)
        except tensorlift.TensorliftError as error:
            return str(error)
        return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--batch-size", type=int, default=256, help="the prompts that a worker takes at a time")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    args.output.mkdir(parents=True)  # Fails if it exists, since Ray would add to an earlier job's files.

    # Ray's CPUs are only a count. Left to its default, each worker would take all the cores of its machine.
    model = tensorlift.load(args.model, args.weights, threads=args.threads)
    # Read before the workers start, since they may take every CPU.
    prompts = ray.data.read_json(str(args.input.resolve()))
    shards = prompts.repartition(target_num_rows_per_block=args.batch_size).materialize()
    replies = shards.map_batches(
        Replier,
        fn_constructor_args=[model],
        fn_constructor_kwargs={"max_tokens": args.max_tokens},
        batch_size=args.batch_size,
        num_cpus=args.threads,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
    ).materialize()
    replies.write_json(str(args.output.resolve()), force_ascii=False)


if __name__ == "__main__":
    main()
