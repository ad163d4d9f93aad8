"""`shrink` on SmolLM2-1.7B beside `llama-quantize`, at the sizes of its Q3_K_S and its Q4_K_M.

The model's widths are multiples of 256, so both tools can use every format. `shrink` gets WikiText-2's valid.txt, the
size, and no limit on the loss. The later runs reuse the first run's first pass, as a user's later calls would.
The peers' importance matrix comes from the very windows of `shrink`'s refit, with the text that the model generated.

`llama-perplexity` scores the second half of chunks of 512 tokens, against the 16-bit file. The chunks are evenly
spaced in WikiText-2's test.txt, and in the last tenth of Python's reference. The best peer is the one with the lowest
divergence on validation text. Build llama.cpp for your CPU: a build without AVX takes several times as long.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shrinker.core import user_path
from shrinker.folders.file_names import GGUF_MODEL, GGUF_ORIGINAL, REPORT_JSON
from shrinker.tasks.language.inputs import LanguageJob, open_job
from studies.common import Row, fill_in, list_parser, matching, plain_errors, remembered, work_folder
from studies.llama_programs import CHUNK_TOKENS, THREADS, LlamaPrograms
from studies.shrinking.commands import run_program
from studies.text import evenly_spaced, scored_texts, windows_of_shrink

MODEL = "hf:HuggingFaceTB/SmolLM2-1.7B"
SIZES = {"Q3_K_S": "776.8MB", "Q4_K_M": "1055.6MB"}
# The embedding is also the head. Its default type rounds the head's input in groups of 256, and Q5_0 in groups of 32.
PEERS = {
    "Q3_K_S": ["Q3_K_S", "IQ3_S", "--token-embedding-type q5_0 IQ3_S"],
    "Q4_K_M": ["Q4_K_M", "--token-embedding-type q5_0 Q4_K_M"],
}
CHUNKS = {"validation": 3, "wikitext-2": 10, "Python's reference": 10}
RUNS: list[Row] = [
    {"size": "Q3_K_S", "minutes": 100, "seed": 0},
    {"size": "Q4_K_M", "minutes": 10, "seed": 0},
    {"size": "Q4_K_M", "minutes": 15, "seed": 0, "speedup": 2.0},
]

Measure = Callable[[Path, LlamaPrograms, Row], Row]

_ANY_DROP = 100  # percent
_OVERRUN = 1.2


def run_shrink(data: Path, settings: Row, out: Path, kept: Path) -> Row:
    """Run `shrink` in a process of its own, so that its memory is known, and copy its file to `kept`."""
    flags = {"model": MODEL, "data": data, "size": SIZES[settings["size"]], "max_drop": _ANY_DROP, "out": out}
    flags |= {"minutes": settings["minutes"], "seed": settings["seed"], "threads": THREADS}
    if "speedup" in settings:
        flags["speedup"] = settings["speedup"]
    facts = run_program(["course_utils", "shrink"], flags, _OVERRUN * 60 * settings["minutes"])
    report = json.loads((out / REPORT_JSON).read_bytes())
    shutil.copyfile(out / GGUF_MODEL, kept)
    return facts | {
        "seconds": report["seconds"],
        "steps": report["chosen"]["steps"],
        "folder_bytes": sum(path.stat().st_size for path in out.rglob("*") if path.is_file()),
    }


def score_files(
    files: dict[str, Path], job: LanguageJob, original: Path, wikitext: Path, programs: LlamaPrograms
) -> dict[str, Row]:
    """Return each file's size, and its scores on each text."""
    tokenizer = job.vocabulary.tokenizer
    results: dict[str, Row] = {name: {"bytes": path.stat().st_size} for name, path in files.items()}
    for domain, split in scored_texts(tokenizer, job.text.validation, wikitext).items():
        count = CHUNKS[domain] * CHUNK_TOKENS // split.tokens.shape[1] + 1  # one more, as it is tokenized again
        text = programs.text_file(tokenizer, evenly_spaced(split, count).tokens)
        for name, path in files.items():
            results[name][domain] = programs.score(path, original, text, CHUNKS[domain])
            print(domain, name, results[name][domain], flush=True)
    return results


def shrink_folder(programs: LlamaPrograms, seed: int) -> Path:
    """Return the folder that all calls of `shrink` with this seed share."""
    return programs.folder / f"shrink-{seed}"


def file_name(settings: Row) -> str:
    """Return the name of the GGUF file that the run with these settings keeps."""
    return "-".join(map(str, settings.values())) + ".gguf"


def measure(wikitext: Path, programs: LlamaPrograms, settings: Row) -> Row:
    """Return the facts of `shrink`'s run, and each file's size, scores and speed."""
    data = wikitext / "valid.txt"
    out = shrink_folder(programs, settings["seed"])
    ours = programs.folder / file_name(settings)
    facts = remembered(ours.with_suffix(".json"), partial(run_shrink, data, settings, out, ours))

    job = open_job(MODEL, data, settings["seed"])
    original = out / GGUF_ORIGINAL
    windows = windows_of_shrink(job, out)
    matrix = programs.importance_matrix(original, job.vocabulary.tokenizer, windows)
    files = {"shrink": ours} | {peer: programs.quantized(original, matrix, peer) for peer in PEERS[settings["size"]]}

    results = score_files(files, job, original, wikitext, programs)
    results["original"] = {"bytes": original.stat().st_size}
    for name, speeds in programs.speeds(files | {"original": original}, tokens=16, turns=7).items():
        results[name] |= speeds
    return facts | {"windows": len(windows), "files": results}


def run_gguf_list(description: str | None, name: str, runs: list[Row], measure_run: Measure) -> None:
    """Run the command line of a study that works in this benchmark's folder."""
    parser = list_parser(description, name)
    parser.add_argument("--text", type=user_path, required=True, help="a folder with WikiText-2's two files")
    parser.add_argument("--llama-cpp", type=user_path, required=True, help="the folder that holds llama-quantize")
    options = parser.parse_args()
    folder = work_folder() / "gguf_peers"
    folder.mkdir(parents=True, exist_ok=True)
    with plain_errors():
        programs = LlamaPrograms(options.llama_cpp, folder)
        fill_in(options.out, matching(runs, options.only), partial(measure_run, options.text, programs))


if __name__ == "__main__":
    run_gguf_list(__doc__, "gguf_peers", RUNS, measure)
