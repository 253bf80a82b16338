"""Holds the lines of `lowbit bench --json` against those of the peers, and plots one matmul over the batch size."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Line = dict[str, Any]

PLOTTED = {"op": "linear", "format": "q4_k", "n": 14336, "k": 4096}
LABELS = {"ggml": "ggml, q4_k", "cublas": "cuBLAS, bf16", "humming": "Humming, int4", "lowbit": "lowbit, q4_k"}


def case(line: Line) -> tuple[str, str, int, int, int]:
    return line["op"], line["format"], line["m"], line["n"], line["k"]


def band(line: Line) -> str:
    if line["op"] not in ("linear", "moe_linear", "attention"):
        return ""
    return "1" if line["m"] == 1 else "2 to 64" if line["m"] <= 64 else "over 64"


def fastest(lines: list[Line]) -> dict[str, dict[tuple[str, str, int, int, int], Line]]:
    """Each library's best line for each case."""
    best: dict[str, dict[tuple[str, str, int, int, int], Line]] = defaultdict(dict)
    for line in sorted(lines, key=lambda line: -line["us"]):
        best[line.get("peer", "lowbit")][case(line)] = line
    return best


def summarize(lines: list[Line]) -> None:
    best, groups = fastest(lines), defaultdict(list)
    ours = best.pop("lowbit", {})
    for peer, theirs in best.items():
        for key in theirs.keys() & ours.keys():
            groups[key[0], peer, band(ours[key])].append((theirs[key]["us"] / ours[key]["us"], key[1:]))
    print(f"{'op':17}{'peer':9}{'M':9}cases  ratio  worst")
    for (op, peer, tokens), ratios in sorted(groups.items()):
        mean, (worst, where) = geometric_mean(ratio for ratio, _ in ratios), min(ratios)
        print(f"{op:17}{peer:9}{tokens:9}{len(ratios):5} {mean:6.2f} {worst:6.2f} at", *where)


def plot(lines: list[Line], path: Path) -> None:
    from matplotlib import pyplot

    best = fastest([line for line in lines if PLOTTED.items() <= line.items()])
    curves = {name: sorted(best[name].values(), key=case) for name in LABELS if name in best}
    if "lowbit" not in curves:
        print("no plot, because these runs lack", PLOTTED)
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    tokens = [line["m"] for line in curves["lowbit"]]
    for name, curve in curves.items():
        width = 2.5 if name == "lowbit" else 1.2
        axes.loglog([line["m"] for line in curve], [line["us"] for line in curve], ".-", lw=width, label=LABELS[name])
    limits = [line["us"] * line["share_of_limit"] for line in curves["lowbit"]]
    axes.loglog(tokens, limits, ":", color="gray", label="the GPU's limit for q4_k in bf16")
    axes.set(xlabel="tokens", ylabel="µs, lower is better", title=f"A weight of {PLOTTED['n']} × {PLOTTED['k']}")
    axes.set_xticks(tokens, map(str, tokens))
    axes.yaxis.set_major_formatter("{x:.0f}")
    axes.minorticks_off()
    axes.legend(frameon=False)
    partial = path.with_suffix(".partial")
    figure.savefig(partial, format=path.suffix[1:], metadata={"Date": None, "Creator": None})
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="files of JSON lines")
    parser.add_argument("--plot", type=Path, metavar="SVG")
    args = parser.parse_args()
    try:
        lines = [json.loads(line) for file in args.files for line in file.read_text("utf-8-sig").splitlines() if line]
    except (OSError, ValueError) as cause:
        parser.error(str(cause))
    summarize(lines)
    if args.plot:
        plot(lines, args.plot)


if __name__ == "__main__":
    main()
