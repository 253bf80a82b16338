"""Times whole models in lowbit and then in llama.cpp, on the same files of random weights, and plots both."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import random_gguf

Line = dict[str, Any]

# The tokens of each prompt, and the numbers of sequences that then decode together.
RUNS = [("512", "1,8,64"), ("4096", "1")]
# Each panel's title, and its case: the op, its tokens, and those in the cache before.
PANELS = {
    "a prompt of 4,096 tokens": ("prefill", 4096, 0),
    "generating for one user": ("decode", 1, 512),
    "generating for 64": ("decode", 64, 512),
}
COLOURS = {"lowbit": "tab:red", "llama.cpp": "tab:gray"}


def output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def measure(lowbit: Path, name: str, folder: Path) -> list[Line]:
    file = folder / f"{name}.gguf"
    if not file.exists():
        random_gguf.write(random_gguf.MODELS[name], file)
    bench = (lowbit, "bench", "model", file, "--device", "cuda:0", "--temp", "0.7", "--json")
    ours = "".join(output_of(*bench, "--tokens", tokens, "--sequences", sequences) for tokens, sequences in RUNS)
    theirs = output_of(sys.executable, Path(__file__).with_name("llama_peer.py"), file, given=ours)
    return [{"peer": "lowbit", **json.loads(line), "model": name} for line in (ours + theirs).splitlines()]


def microseconds(lines: list[Line]) -> dict[tuple[str, str, str, int, int], float]:
    return {(line["peer"], line["model"], line["op"], line["m"], line["cached"]): line["us"] for line in lines}


def summarize(lines: list[Line]) -> None:
    times = microseconds(lines)
    print(f"{'model':15}{'op':9}tokens cached  lowbit, ms  llama.cpp  ratio")
    for (peer, model, op, m, cached), ours in times.items():
        if peer == "lowbit":
            theirs = times["llama.cpp", model, op, m, cached]
            print(f"{model:15}{op:9}{m:6} {cached:6} {ours / 1e3:11.2f} {theirs / 1e3:10.2f} {theirs / ours:6.2f}")


def plot(lines: list[Line], path: Path) -> None:
    from matplotlib import pyplot

    times = microseconds(lines)
    models = list(dict.fromkeys(line["model"] for line in lines))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(8.4, 2.9), layout="constrained")
    for axes, (title, (op, m, cached)) in zip(panels, PANELS.items(), strict=True):
        for shift, (peer, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            rates = [1e6 * m / times[peer, model, op, m, cached] for model in models]
            bars = axes.bar([place + shift for place in range(len(models))], rates, 0.4, color=colour, label=peer)
            axes.bar_label(bars, fmt="{:,.0f}", fontsize=9)
        axes.set(title=title, yticks=[], ymargin=0.12)
        axes.set_xticks(range(len(models)), models)
        axes.spines[["top", "left", "right"]].set_visible(False)
    panels[0].set_ylabel("tokens a second")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lowbit", type=Path, help="the program")
    parser.add_argument(
        "folder", type=Path, help="for the files, which take 24 GB, and for models.jsonl and models.svg"
    )
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(random_gguf.MODELS)} [default: all]")
    args = parser.parse_args()
    for name in set(args.models) - random_gguf.MODELS.keys():
        parser.error(f"{name} is none of {', '.join(random_gguf.MODELS)}")
    lines = [line for name in args.models or random_gguf.MODELS for line in measure(args.lowbit, name, args.folder)]
    (args.folder / "models.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    summarize(lines)
    plot(lines, args.folder / "models.svg")


if __name__ == "__main__":
    main()
