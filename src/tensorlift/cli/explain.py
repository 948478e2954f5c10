"""`tensorlift explain`."""

from collections import Counter, defaultdict
from typing import Annotated, NamedTuple

import typer

from tensorlift.cli import options
from tensorlift.cli.output import load_either, print_json, print_table
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.specs import LayoutSpec, RefusedError
from tensorlift.specs.operands import runs_on_tokens


class Line(NamedTuple):
    location: str
    spec: str
    kernel: str


@options.grouped(without=["threads"])
def explain(
    model: options.ModelName,
    ir: Annotated[bool, typer.Option("--ir", help="Print the kernels' optimised IR.")] = False,
    assembly: Annotated[bool, typer.Option("--assembly", "--asm", help="Print the kernels' assembly.")] = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Show which source lines became which spec and kernel, and what was refused."""
    try:
        engine = load_either(model, loading._replace(threads=1)).engine
    except RefusedError as error:
        if json:
            print_json({"specs": [], "refusals": error.refusals})
        raise
    if ir:
        print(engine.executable.listing(assembly=False))
    if assembly:
        print(engine.executable.listing(assembly=True))
    if ir or assembly:
        return
    lines, image, refusals = _lines(engine), engine.image, engine.program.refusals
    if json:
        specs = [line._asdict() | {"count": count} for line, count in lines.items()]
        length = {"context": image.context, "context_note": image.context_note}
        return print_json({"target": image.target, **length, "specs": specs, "refusals": refusals})
    print_table(
        ["Source", "Spec", "Count", "Kernel"], [(x.location, x.spec, count, x.kernel) for x, count in lines.items()]
    )
    kernels = len({call.kernel for call in image.calls})
    print(f"\n{len(image.calls)} calls of {kernels} kernels, for {image.target}. Context: {image.context} tokens.")
    if image.context_note:
        print(image.context_note)
    print("\n  ".join(["Refused:", *map(str, refusals)]) if refusals else "Nothing was refused.")


def _lines(engine: LoadedImage) -> Counter[Line]:
    program = engine.program
    kernels: dict[int, dict[str, None]] = defaultdict(dict)
    for call in engine.image.calls:
        for position in call.specs:
            kernels[position][call.kernel] = None
    lines: Counter[Line] = Counter()
    for position, (spec, location) in enumerate(zip(program.specs, program.locations, strict=True)):
        if not runs_on_tokens(program, spec):
            kernel = "none: computed while loading"
        else:
            kernel = ", ".join(kernels[position]) or "none: a view"
        title = "Layout" if isinstance(spec, LayoutSpec) else spec.title
        lines[Line(location, title, kernel)] += 1
    return lines
