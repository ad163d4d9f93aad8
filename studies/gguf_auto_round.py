"""Intel's auto-round on SmolLM2-1.7B, as a further peer in the benchmark `gguf_peers`. Run that one first.

It gets the calibration windows that `shrink` had, and its files are scored in the same way. For GGUF it recommends
0 steps of tuning, which is a search for scales with an importance matrix, except at three bits. Its default there is
200 steps on 16,384 tokens for each block, which would take a day on two cores. So it gets fewer and smaller steps.

Install auto-round and sentencepiece in a second environment beside the course, and run this from there.
"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from torch import Tensor

from shrinker.core.environment import installed_version
from shrinker.folders.file_names import GGUF_ORIGINAL
from shrinker.tasks.language.inputs import open_job
from studies.common import Row, remembered
from studies.gguf_peers import MODEL, file_name, run_gguf_list, score_files, shrink_folder
from studies.llama_programs import LlamaPrograms
from studies.peers import import_peer
from studies.text import windows_of_shrink

RUNS = [
    {"size": "Q3_K_S", "steps": 0, "seed": 0},
    {"size": "Q4_K_M", "steps": 0, "seed": 0},
    {"size": "Q3_K_S", "steps": 100, "seed": 0},
    {"size": "Q3_K_S", "steps": 160, "seed": 0},  # about the time that `shrink` took
]
BATCH_WINDOWS = 4


def run_auto_round(model_folder: Path, windows: Tensor, settings: Row, kept: Path) -> Row:
    """Quantize the model with auto-round, move its file to `kept`, and return the time that it took."""
    auto_round = import_peer("auto_round")
    scheme = f"gguf:{settings['size'].lower()}"
    started = time.perf_counter()
    quantizer = auto_round.AutoRound(
        str(model_folder),
        scheme=scheme,
        iters=settings["steps"],
        dataset=list(windows.split(BATCH_WINDOWS)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        batch_size=BATCH_WINDOWS,
        seed=settings["seed"],
        device_map="cpu",
    )
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        quantizer.quantize_and_save(folder, format=scheme)
        (written,) = Path(folder).rglob("*.gguf")
        shutil.move(written, kept)
    return {"seconds": time.perf_counter() - started, "auto_round": installed_version("auto-round")}


def measure(wikitext: Path, programs: LlamaPrograms, settings: Row) -> Row:
    """Return auto-round's time, and its file's size and scores."""
    out = shrink_folder(programs, settings["seed"])
    job = open_job(MODEL, wikitext / "valid.txt", settings["seed"])
    windows = windows_of_shrink(job, out)
    path = programs.folder / f"auto-round-{file_name(settings)}"
    quantize = partial(run_auto_round, job.files[0].parent, windows, settings, path)
    facts = remembered(path.with_suffix(".json"), quantize)
    files = score_files({"auto-round": path}, job, out / GGUF_ORIGINAL, wikitext, programs)
    return facts | {"windows": len(windows), "files": files}


if __name__ == "__main__":
    run_gguf_list(__doc__, "gguf_auto_round", RUNS, measure)
