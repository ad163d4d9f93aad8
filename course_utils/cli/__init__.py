"""The command `compression-course`. Each command imports what it needs, so that the others start quickly."""

import argparse
import sys
from collections.abc import Sequence

from course_utils._system.allocator import keep_freed_memory
from course_utils._system.errors import CourseError
from course_utils._system.files import user_path
from course_utils._system.settings import SHAPES, data_source
from course_utils.profiles import PROFILES, read_settings

_DATA_HELP = "cifar10, shapes, auto, a copy of CIFAR-10, or a folder of images (default: COURSE_DATA, else auto)"
_FACTORY_HELP = "FILE.py:FUNCTION, for a checkpoint file that holds a network of your own"


def _run(arguments: argparse.Namespace) -> int:
    read_settings(profile=arguments.profile, seed=arguments.seed)  # refuses without waiting for PyTorch
    from course_utils.engine.pipeline import compress

    keep_freed_memory()
    run = compress(**{name: value for name, value in vars(arguments).items() if name not in ("command", "passed_on")})
    print(f"\n{run.board}\n\nWrote model.onnx, report.json and report.html in {run.folder}")
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from course_utils.storage.checkpoints import load_checkpoint
    from course_utils.storage.export import export_onnx

    # The data only says which checkpoints the names mean. A file says for itself what it was trained on.
    means_shapes = data_source(arguments.data) == SHAPES and not user_path(arguments.name).is_file()
    checkpoint = load_checkpoint(arguments.name, SHAPES if means_shapes else None, factory=arguments.factory)
    path = export_onnx(checkpoint.model, arguments.out, classes=checkpoint.classes, image_shape=checkpoint.image_shape)
    print(f"Wrote {path}: {path.stat().st_size / 1024:,.0f} KiB, trained on {checkpoint.dataset}.")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from course_utils.cli.doctor import examine

    examine(arguments.data)
    return 0


def _init(arguments: argparse.Namespace) -> int:
    from course_utils.cli.lessons import copy_lessons

    copy_lessons(arguments.folder, student=arguments.student)
    return 0


def _prepare(arguments: argparse.Namespace) -> int:
    from course_utils.cli.preparing import prepare

    prepare(arguments.folder, data_source(arguments.data), arguments.language_model)
    return 0


def _stamp(arguments: argparse.Namespace) -> int:
    from course_utils.cli.stamping import stamp

    stamp(arguments.address, arguments.folder, arguments.branch)
    return 0


def _grade(arguments: argparse.Namespace) -> int:
    from course_utils.cli.grading import grade

    grade(arguments.folder, arguments.out, arguments.checks, arguments.seconds)
    return 0


def _lab(arguments: argparse.Namespace) -> int:
    from course_utils.cli.lessons import open_lab

    return open_lab(arguments.passed_on)


def _test(arguments: argparse.Namespace) -> int:
    from course_utils.cli.testing import run_tests

    return run_tests(arguments.passed_on)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="compression-course", description="A course in neural-network compression.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="train, prune, distil, quantize and export; the same command resumes")
    run.add_argument("--profile", help=f"{', '.join(PROFILES)} (default: COURSE_PROFILE, else quick)")
    run.add_argument("--data", help=_DATA_HELP)
    run.add_argument("--model", help="a checkpoint's name or file, a torchvision name, or FILE.py:FUNCTION")
    run.add_argument("--weights", help="its state dict: a file, or hf:OWNER/MODEL")
    run.add_argument("--factory", help=_FACTORY_HELP)
    run.add_argument("--normalize", help="data (the default), imagenet, half, none, or 3 means and 3 deviations")
    run.add_argument("--image-size", type=int, help="the side that your images get (default: their median, up to 224)")
    run.add_argument("--classes", nargs="+", metavar="NAME", help="your classes in the model's order (default: sorted)")
    run.add_argument("--no-flip", dest="flip", action="store_false", help="never mirror images, as for text or digits")
    run.add_argument("--effort", type=float, default=1, help="multiplies the length of all training (default: 1)")
    run.add_argument("--flops", help="the budget: a count such as 60e6, or a share (default: 74%%)")
    run.add_argument("--divisor", type=int, help="keep channels in multiples of this (default: 16, or 8 if need be)")
    run.add_argument("--seed", type=int, help="default: 0, or 123 with the tutorial profile")
    run.add_argument("--out", type=user_path, help="the run's folder (default: one under COURSE_HOME/runs)")
    run.set_defaults(command=_run)

    export = commands.add_parser("export", help="write a checkpoint as one ONNX file")
    export.add_argument("name", help="a reference checkpoint (baseline, pruned, compact...) or a checkpoint file")
    export.add_argument("--out", type=user_path, required=True, metavar="FILE.onnx")
    export.add_argument("--data", help="with shapes, names mean the shapes checkpoints (default: COURSE_DATA)")
    export.add_argument("--factory", help=_FACTORY_HELP)
    export.set_defaults(command=_export)

    doctor = commands.add_parser("doctor", help="check versions, device, data and disk; downloads nothing")
    doctor.add_argument("--data", help=_DATA_HELP)
    doctor.set_defaults(command=_doctor)

    init = commands.add_parser("init", help="copy the lessons into a folder, overwriting nothing")
    init.add_argument("folder", type=user_path)
    init.add_argument("--student", action="store_true", help="without outputs, so that predictions are not spoiled")
    init.set_defaults(command=_init)

    prepare = commands.add_parser("prepare", help="copy CIFAR-10 and the language model into a folder to share")
    prepare.add_argument("folder", type=user_path)
    prepare.add_argument("--data", help="cifar10, a copy of it, or shapes (default: COURSE_DATA, else cifar10)")
    prepare.add_argument("--language-model", metavar="NAME", help="on the Hub, a folder, or none (default: SmolLM2)")
    prepare.set_defaults(command=_prepare)

    stamp = commands.add_parser("stamp", help="write the course's git address into every set-up cell and Colab badge")
    stamp.add_argument("address", help="such as https://github.com/OWNER/NAME")
    stamp.add_argument("folder", type=user_path, nargs="?", help="of lessons (default: the checkout's)")
    stamp.add_argument("--branch", help="or tag (default: the repository's own)")
    stamp.set_defaults(command=_stamp)

    grade = commands.add_parser("grade", help="check handed-in notebooks; this RUNS THEIR CODE, and is no sandbox")
    grade.add_argument("folder", type=user_path)
    grade.add_argument("--out", type=user_path, default=user_path("grades.csv"), help="default: grades.csv")
    grade.add_argument("--checks", type=user_path, metavar="FILE.py", help="your own checks, in place of the course's")
    grade.add_argument("--seconds", type=float, default=300, help="the time limit for each notebook (default: 300)")
    grade.set_defaults(command=_grade)

    lab = commands.add_parser("lab", help="open the lessons in JupyterLab, which gets any further options")
    lab.set_defaults(command=_lab)
    test = commands.add_parser("test", help="run the unit tests and every notebook; pytest gets any further options")
    test.set_defaults(command=_test)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, passed_on = parser.parse_known_args(argv)
    if passed_on and arguments.command not in (_lab, _test):
        parser.error(f"unrecognized arguments: {' '.join(passed_on)}")
    arguments.passed_on = passed_on
    try:
        return int(arguments.command(arguments))
    except CourseError as error:
        print(error, file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f"{error}.\nRun `compression-course doctor`, which names what to install.", file=sys.stderr)
    except OSError as error:
        print(f"{error}\nCheck that path, its permissions and the free space on its disk.", file=sys.stderr)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # PyTorch's, which is not imported here
            raise
        print("The GPU ran out of memory.\nClose what else is using it, or set COURSE_DEVICE=cpu.", file=sys.stderr)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from what was saved.", file=sys.stderr)
        return 130
    return 1
