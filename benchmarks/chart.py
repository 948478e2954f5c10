"""Draws the throughput benchmark's bars: a row for each model, and a column for each phase."""

from pathlib import Path

COLOURS = {"tensorlift": "#d9480f", "OpenVINO": "#1c7ed6", "llama.cpp": "#495057", "transformers": "#adb5bd"}
# As a share of the distance between two weight types.
BAR_PITCH = 0.22

# Tokens per second, by weight type and then by engine.
Panel = dict[str, dict[str, float]]


def draw(panels: dict[str, dict[str, Panel]], path: Path) -> None:
    """`panels` is by model and then by phase."""
    from matplotlib import patches, pyplot

    pyplot.rcParams.update(
        {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    )
    rows = len(panels)
    columns = max(map(len, panels.values()))
    inches = (4.5 * columns, 0.4 + 1.8 * rows)
    figure, grid = pyplot.subplots(rows, columns, figsize=inches, squeeze=False, layout="constrained")
    drawn = set()
    for (model, by_phase), row in zip(panels.items(), grid, strict=True):
        row[0].set_ylabel("tokens/s")
        for (phase, panel), axes in zip(by_phase.items(), row, strict=True):
            axes.set_title(f"{model}, {phase}", size=9)
            _draw_panel(axes, panel)
            drawn.update(*panel.values())
    legend = [patches.Patch(color=colour, label=engine) for engine, colour in COLOURS.items() if engine in drawn]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes, panel: Panel) -> None:
    for tick, rates in enumerate(panel.values()):
        # The bars that a weight type has are centred on its tick.
        first = tick - BAR_PITCH * (len(rates) - 1) / 2
        places = [first + BAR_PITCH * number for number in range(len(rates))]
        bars = axes.bar(places, list(rates.values()), 0.92 * BAR_PITCH, color=[COLOURS[engine] for engine in rates])
        axes.bar_label(bars, [f"{rate:.1f}" if rate < 100 else f"{rate:.0f}" for rate in rates.values()], size=7)
    axes.set_xticks(range(len(panel)), list(panel))
    # Room for the tallest bar's label.
    axes.margins(y=0.12)
