"""Draws the rows of docs/performance.md that stand beside a peer, so that the chart cannot differ from the table."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
ROW = r"^\| (.+?) \| .+? \| (.+?): .+? \| ([\d.]+)× \|"

if __name__ == "__main__":
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE)[::-1]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vivad", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(rows) + 0.8), layout="constrained")
    bars = axes.barh([f"{work}\nagainst {peer}" for work, peer, _ in rows], [float(row[2]) for row in rows], 0.6)
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xlabel("vivad's speed against its peer, on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "peers.svg", metadata={"Date": None, "Creator": None})
