"""Installs the last commit as users do, from a wheel and from a git URL, and runs the commands outside the checkout.

    python scripts/check_install.py

Each install gets a fresh virtual environment. It borrows torch and the other dependencies from the Python that runs
this script, which therefore needs the `dev` extra. The build tools come from the package index.
"""

import json
import os
import re
import site
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
        sdist, wheel = build(folder / "source", folder)
        check_contents(folder / "source", sdist, wheel)
        ENVIRONMENT["HF_DATASETS_CACHE"] = str(folder / "datasets")
        model = folder / "tiny model"
        save = "import sys; from tests.cli.test_finetune import save_model; save_model(sys.argv[1])"
        run(sys.executable, "-c", save, model, cwd=folder / "source")
        for label, source in (("wheel", wheel.as_uri()), ("git", f"git+{(folder / 'source').as_uri()}")):
            programs = install(source, folder / label)
            try_commands(programs, folder / f"{label} work")
            try_finetune(programs, model, folder / f"{label} work")
            print(f"From {label}: demo, inspect, report and finetune work.")


def build(source: Path, folder: Path) -> tuple[Path, Path]:
    """An sdist, and a wheel made from that sdist. A file that git doesn't know is planted, and must be in neither."""
    (source / "stray.safetensors").touch()
    python = new_environment(folder / "builder") / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "build", cwd=folder)
    run(python, "-m", "build", "--outdir", folder / "dist", source, cwd=folder)
    return next(folder.glob("dist/*.tar.gz")), next(folder.glob("dist/*.whl"))


def check_contents(source: Path, sdist: Path, wheel: Path) -> None:
    tracked = set(run("git", "ls-files", "-z", cwd=source).split("\0")) - {""}
    package = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    with zipfile.ZipFile(wheel) as archive:
        in_wheel = {name for name in archive.namelist() if ".dist-info/" not in name}
    with tarfile.open(sdist) as archive:
        in_sdist = {name.partition("/")[2] for name in archive.getnames()} - {"PKG-INFO"}
    require(not package - in_wheel, f"The wheel lacks {sorted(package - in_wheel)}.")
    require(not in_wheel - package, f"The wheel has stray files: {sorted(in_wheel - package)}.")
    require(not in_sdist - tracked, f"The sdist has stray files: {sorted(in_sdist - tracked)}.")
    for path, names in ((sdist, in_sdist), (wheel, in_wheel)):
        print(f"{path.name}: {len(names)} files, {path.stat().st_size / 1000:.0f} kB, none stray.")


def install(requirement: str, folder: Path) -> Path:
    """Install into a new environment, and return its folder of programs."""
    programs = new_environment(folder)
    python = programs / "python"
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip()
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--quiet", "--no-deps", requirement, cwd=folder)
    # Plain paths come after the environment's own packages, and an editable install among them is not followed.
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()), "utf-8")
    found = run(python, "-c", "import stretto; print(stretto.__file__)", cwd=folder).strip()
    require(Path(found).is_relative_to(packages), f"stretto came from {found}, not from the install.")
    return programs


def try_commands(programs: Path, work: Path) -> None:
    work.mkdir()
    stretto = programs / "stretto"
    run(stretto, "demo", "--max-duration", "20ba", "--run-dir", "run", cwd=work)
    require(
        "finished" in run(stretto, "inspect", "run", cwd=work).lower(), "inspect doesn't say that the run finished."
    )
    facts = json.loads(run(stretto, "inspect", "run", "--json", cwd=work))
    require(facts["progress"]["batch"] == 20, f"The demo ended at {facts['progress']}.")
    require({each["verifies"] for each in facts["checkpoints"]} == {True}, f"Checkpoints: {facts['checkpoints']}.")
    run(stretto, "report", "run", "--output", "report.html", cwd=work)
    require("train/loss" in (work / "report.html").read_text("utf-8"), "The report has no loss curve.")


def try_finetune(programs: Path, model: Path, work: Path) -> None:
    rows = [{"prompt": f"Is {number} odd?", "completion": "yes" if number % 2 else "no"} for number in range(40)]
    (work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    options = ("--run-dir", "tuned", "--lora", "4", "optimizers.lr=1e-2")
    output = run(programs / "stretto", "finetune", model, "rows.jsonl", *options, cwd=work)
    losses = re.search(r"^eval/loss +(\S+) +(\S+)$", output, re.MULTILINE)
    require(losses is not None and float(losses[2]) < float(losses[1]), f"The held-out loss did not fall:\n{output}")
    load = "import transformers; transformers.pipeline('text-generation', 'tuned/model')('Is 7', max_new_tokens=2)"
    run(programs / "python", "-c", load, cwd=work)


def new_environment(folder: Path) -> Path:
    venv.create(folder, symlinks=os.name != "nt")
    return folder / ("Scripts" if os.name == "nt" else "bin")


def run(*command: str | Path, cwd: Path) -> str:
    result = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    require(result.returncode == 0, f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(problem)


if __name__ == "__main__":
    main()
