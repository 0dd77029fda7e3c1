"""Repeats published figures by their keys, on random weights, and writes each to the results file as it comes.

python tools/measure.py CONFIGS                            Every figure
python tools/measure.py CONFIGS 26b+q4_k fp8:stream,long   A variant's figures, and some of another's
python tools/measure.py CONFIGS fp8 -- --enforce-eager     With more flags for `culet bench engine`

CONFIGS has a folder for each model, named as on the hub (gemma-4-E4B-it, gemma-4-E4B-it-assistant, ...), with its
small files and no weights. A folder without a tokenizer takes CONFIGS/tokenizer/tokenizer.json, or the same in .xz.
"""

import argparse
import json
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from culet.bench.results import CODE_RATES, run_behind, source_commit
from culet.config.engine import DUMMY_QUANTIZATIONS

ROOT = Path(__file__).resolve().parents[1]
CHAT_RATES = (0.646, 0.418, 0.278)  # Published for E4B's drafter on chat: 2.34 tokens a step.
MODELS = {
    "e2b": "gemma-4-E2B-it",
    "12b": "gemma-4-12B-it",
    "26b": "gemma-4-26B-A4B-it",
    "31b": "gemma-4-31B-it",
    "llama-3.2-3b-instruct": "Llama-3.2-3B-Instruct",
}
# A copy of the model's folder declares each of these as its `quantization_config`.
DECLARED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True},
    "gptq8": {"quant_method": "gptq", "bits": 8, "group_size": 64, "sym": True},
}
FLAGS = {
    "bf16": [],
    "fp8": ["--quantization=fp8"],
    "nvfp4": ["--quantization=nvfp4"],
    "q4_k": ["--quantization=q4_k_m"],
    **{name: [f"--quantization={name}"] for name in DUMMY_QUANTIZATIONS if name != "q4_k_m"},
    "w4a16": [],  # Its checkpoint has a folder of its own.
    "kv8": ["--kv-cache-dtype=fp8"],
    "lora": ["--enable-lora"],
}
DRAFTERS = ("mtp", "dflash")
# The published figures, those that most people run first.
ROWS = {
    "26b+q4_k": "stream chat32 prefill8192_ms",
    "31b+q4_k": "stream chat32 prefill8192_ms",
    "26b+nvfp4": "stream",
    "31b+nvfp4": "stream resume_ms",
    "31b+nvfp4+mtp": "stream",
    "31b+nvfp4+dflash+code": "stream",
    **{f"26b+{name}": "stream" for name in ("iq4_xs", "iq4_nl", "mxfp4", "q3_k", "q2_k", "iq3_s", "iq3_xxs")},
    **{f"26b+{name}": "stream" for name in DECLARED},
    "26b+fp8+kv8": "stream agent",
    "nvfp4": "stream chat32",
    "nvfp4+mtp": "stream chat32",
    "nvfp4+mtp+code": "stream",
    "fp8+mtp+code": "stream",
    "fp8+lora": "stream chat32",
    "bf16": "stream chat32",
    "fp8": "stream chat32 chat128 prefill256_ms prefill8192_ms prefill32768_ms long chat32_moving turn_ms resume_ms "
    "http_chat32 http_json32 image_ttft_ms video_ttft_ms start_warm_s",
    "fp8+mtp": "stream chat32",
    "w4a16": "stream",
    "q4_k": "stream",
    "e2b+fp8": "stream prefill8192_ms",
    "12b+fp8": "stream chat32 prefill8192_ms",
    "31b+fp8": "prefill8192_ms",
    "llama-3.2-3b-instruct+bf16": "stream prefill8192_ms",
}


def engine_line(key: str, folder: Path) -> list[str]:
    """The model and the flags that a key stands for. `folder` holds the models' folders."""
    words = key.split("+")
    if unknown := set(words) - {*MODELS, *DECLARED, *FLAGS, *DRAFTERS, "code"}:
        raise SystemExit(f"{key} has the word {unknown.pop()!r}; the published keys are {', '.join(ROWS)}.")
    name = MODELS.get(words[0], "gemma-4-E4B-it")
    suffix = "-qat-w4a16-ct" * ("w4a16" in words) + "".join(f"-{word}" for word in words if word in DECLARED)
    line = [str(folder / (name + suffix)), "--load-format=dummy"]
    line += [flag for word in words for flag in FLAGS.get(word, ())]
    if not (method := next((word for word in words if word in DRAFTERS), None)):
        if "code" in words:
            raise SystemExit(f"{key} needs a drafter, such as mtp, for its word 'code'.")
        return [*line, "--draft=none"]
    drafter = folder / f"{name}-assistant" if method == "mtp" else ROOT / "tools" / f"dflash-{words[0]}"
    speculation: dict[str, object] = {"method": method, "model": str(drafter), "rejection_sample_method": "synthetic"}
    if "code" in words:  # The engine chooses the length.
        speculation["synthetic_acceptance_rates"] = CODE_RATES
    else:
        speculation |= {"synthetic_acceptance_rates": CHAT_RATES, "num_speculative_tokens": len(CHAT_RATES)}
    return [*line, f"--speculative-config={json.dumps(speculation)}"]


def workload_of(figure: str) -> str:
    return re.sub(r"(_ttft|_decode)?_ms$|_(warm|cold)_s$", "", figure)


def select(specs: Sequence[str]) -> dict[str, list[str]]:
    """The figures of each key, from KEY or KEY:FIGURE,FIGURE. A key that comes twice is still loaded once."""
    chosen: dict[str, list[str]] = {}
    for key, _, names in (spec.partition(":") for spec in specs or ROWS):
        chosen.setdefault(key, []).extend(names.split(",") if names else ROWS.get(key, "stream").split())
    return chosen


def link_models(configs: Path, folder: Path) -> None:
    """Mirrors CONFIGS, with a tokenizer in each folder that lacks one, and a copy of each for what is `DECLARED`."""
    shared = configs / "tokenizer" / "tokenizer.json"
    if not shared.exists() and (packed := shared.with_suffix(".json.xz")).exists():
        (shared := folder / shared.name).write_bytes(lzma.decompress(packed.read_bytes()))
    for config in configs.glob("*/config.json"):
        (model := folder / config.parent.name).mkdir()
        files = {shared.name: shared} if shared.exists() and model.name.startswith("gemma") else {}
        for name, target in (files | {path.name: path for path in config.parent.iterdir()}).items():
            (model / name).symlink_to(target)
        for word, declared in DECLARED.items():
            copy = shutil.copytree(model, f"{model}-{word}", True, shutil.ignore_patterns(config.name))
            settings = json.loads(config.read_bytes()) | {"quantization_config": declared}
            Path(copy, config.name).write_text(json.dumps(settings))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path, metavar="CONFIGS")
    parser.add_argument("keys", nargs="*", metavar="KEY[:FIGURE,...]", help=f"published: {', '.join(ROWS)}")
    parser.add_argument(
        "--json", type=Path, default=ROOT / "docs" / "results.json", help="(default: docs/results.json)"
    )
    parser.add_argument("--commit", default=source_commit(), help="to record (default: that of this checkout)")
    parser.add_argument("--missing", action="store_true", help="skip figures that the file has from this commit")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    split = argv.index("--") if "--" in argv else len(argv)
    args, more_flags = parser.parse_intermixed_args(argv[:split]), argv[split + 1 :]
    if not args.commit:
        parser.error("this is no git checkout, so give --commit")
    if not args.configs.is_dir():
        parser.error(f"{args.configs} is not a folder")
    known = json.loads(args.json.read_bytes()) if args.missing and args.json.exists() else {}
    failed = []
    with tempfile.TemporaryDirectory(prefix="culet-models-") as temporary:
        folder, commands = Path(temporary), {}
        link_models(args.configs.resolve(), folder)
        for key, names in select(args.keys).items():
            if names := [name for name in names if run_behind(known, key, name).get("commit") != args.commit]:
                command = ["bench", "engine", *engine_line(key, folder), *more_flags, f"--variant={key}"]
                command += [f"--json={args.json}", f"--commit={args.commit}"]
                commands[key] = [*command, "--workload", *dict.fromkeys(map(workload_of, names))]
        for key, command in commands.items():
            print("culet", shlex.join(command).replace(temporary, os.fspath(args.configs)), flush=True)
            if not args.dry_run and subprocess.call([sys.executable, "-m", "culet", *command]):
                failed.append(key)  # The others still get their turn.
    if failed:
        print(f"Failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
