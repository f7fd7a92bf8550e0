"""Draw the results of embedding_step.py.

python benchmarks/embedding_chart.py RESULTS.json CHART.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    names, results = zip(*document["workloads"].items(), strict=True)

    figure = Figure(figsize=(9, 1.6 + 0.22 * len(names)), layout="constrained")
    figure.suptitle(
        f"ctrflow's time as a share of FBGEMM's. Shorter is faster.\n{document['machine']['device']}"
    )
    step, forward = figure.subplots(1, 2, sharey=True)
    colours = ["#1f5fa8" if result["pytorch"] else "#8fb4dc" for result in results]  # standard, or swept
    for axes, part, title in ((step, "step", "Whole step"), (forward, "forward", "Forward alone")):
        shares = [result["ctrflow"][part] / result["fbgemm"][part] for result in results]
        bars = axes.barh(names, shares, color=colours)
        axes.bar_label(bars, [f"{1 / share:.2f}x" for share in shares], padding=3, fontsize=8)
        axes.axvline(1, color="#b03a2e", linewidth=1, label="FBGEMM")
        axes.set(title=title, xlim=(0, max(1, *shares) + 0.15), ylim=(len(names) - 0.3, -0.7))
        axes.spines[["top", "right"]].set_visible(False)
    floors = [result["floor"] / result["fbgemm"]["step"] for result in results]
    step.plot(floors, names, "|", color="black", markeredgewidth=1.5, label="memory floor")
    figure.legend(*step.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(options.chart, dpi=100)


if __name__ == "__main__":
    main()
