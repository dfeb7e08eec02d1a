"""Rerun the paper's figures and claims, and write figures and results.json to a directory."""

import argparse
import json
import time
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import gajax
from experiments.paper import comparisons, filters, signals, theory

CONFIG_DIRECTORY = Path(__file__).parent
STUDIES = {
    "fig1": filters.run_linear_study,
    "fig2": filters.run_nonlinear_study,
    "ablation": filters.run_ablation_study,
    "rates": filters.run_rates_study,
    "fig4": comparisons.run_rotation_study,
    "starts": comparisons.run_initialization_study,
    "memory": comparisons.run_memory_study,
    "threshold": comparisons.run_threshold_study,
    "minima": comparisons.run_local_minima_study,
    "rugged": comparisons.run_multimodal_study,
    "rivals": comparisons.run_baselines_study,
    "timed": comparisons.run_timed_study,
    "fig5": signals.run_cascade_study,
    "fig6": signals.run_parallel_study,
    "convergence": theory.run_convergence_study,
    "floor": theory.run_quantization_study,
    "scaling": theory.run_scaling_study,
}


def main(arguments=None):
    options = parse_arguments(arguments)
    config = tomllib.loads(options.config.read_text())
    options.out.mkdir(parents=True, exist_ok=True)
    results_path = options.out / "results.json"
    results = (
        json.loads(results_path.read_text()) if options.studies and results_path.exists() else {}
    )
    for name in options.studies or STUDIES:
        settings = config["all"] | config[name]
        start_time = time.perf_counter()
        with warnings.catch_warnings():
            # The paper's genes and networks are not identifiable, and need not be.
            warnings.simplefilter("ignore", gajax.FitWarning)
            study_results, figure = STUDIES[name](SimpleNamespace(**settings))
        if figure is not None:
            save_figure(figure, options.out / f"paper-{name}.png")
        results[name] = {
            "settings": settings,
            "seconds": time.perf_counter() - start_time,
            **study_results,
        }
        results_path.write_text(json.dumps(results, indent=1))
        print(f"\n== {name}", *format_lines(results[name]), sep="\n", flush=True)
    return results


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m experiments.paper", description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}; by default all")
    parser.add_argument(
        "--config", type=Path, default=CONFIG_DIRECTORY / "full.toml", help="seeds and budgets"
    )
    parser.add_argument(
        "--quick",
        dest="config",
        action="store_const",
        const=CONFIG_DIRECTORY / "quick.toml",
        help="small budgets, which show only that each study runs",
    )
    parser.add_argument("--out", type=Path, default=Path("build/paper"))
    options = parser.parse_args(arguments)
    if unknown_studies := [name for name in options.studies if name not in STUDIES]:
        parser.error(f"there is no study {unknown_studies[0]!r}; choose from {', '.join(STUDIES)}")
    return options


def save_figure(figure, path):
    """Save `figure` with a 256-color palette, which reduces the file size to a third."""
    from PIL import Image

    figure.savefig(path, dpi=220)
    with Image.open(path) as image:
        quantized_image = image.convert("RGB").quantize(256, dither=Image.Dither.NONE)
    quantized_image.save(path, optimize=True)


def format_lines(results, indent=""):
    for key, value in results.items():
        if isinstance(value, dict) and any(isinstance(v, dict | str) for v in value.values()):
            yield f"{indent}{key}:"
            yield from format_lines(value, indent + "  ")
        else:
            yield f"{indent}{key}: {format_value(value)}"


def format_value(value):
    if isinstance(value, dict):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    main()
