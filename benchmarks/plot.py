"""Draw the JSON of `m3 bench` from standard input: uv run --with matplotlib python -m benchmarks.plot OUT.png"""

import json
import sys

from matplotlib.figure import Figure


def main():
    report, figure = json.load(sys.stdin), Figure(figsize=(9, 3.4), layout="constrained")
    contexts = sorted({row["context"] for row in report["rows"]})
    for axes, phase in zip(figure.subplots(1, 2), ("prefill", "decode"), strict=True):
        for engine, style in zip(("mlx-minimax-m3", "mlx-lm", "mlx-vlm"), ("o-", "s-", "x--"), strict=True):
            rows = [row for row in report["rows"] if row["engine"] == engine]
            speeds = [row[f"{phase}_tokens_per_second"] for row in rows]
            axes.loglog([row["context"] for row in rows], speeds, style, label=engine)
        axes.set(title=phase.title(), xlabel="tokens of context", ylabel="tokens a second")
        axes.set_xticks(contexts, [f"{context >> 10}k" if context >> 10 else context for context in contexts])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(f"{report['chip']}: {report['model']}", fontsize="medium")
    figure.savefig(sys.argv[1], dpi=100)


if __name__ == "__main__":
    main()
