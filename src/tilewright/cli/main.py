"""The commands and their options."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli import scripts
from tilewright.errors import ArgumentError
from tilewright.runtime import cache
from tilewright.runtime.files import replacing

app = typer.Typer(
    help="A GPU compiler for deep learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_runs_a_script = app.command(context_settings={"allow_interspersed_args": False})

Script = Annotated[str, typer.Argument(help="A Python file, or with -m a module.")]
Subject = Annotated[
    str, typer.Argument(help="A Python file, with -m a module, a .pt2 file from torch.export, or a saved engine.")
]
Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")]
IsModule = Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")]
TargetName = Annotated[str, typer.Option("--target", help='"cuda", "cpu" or "sim"; "cuda -arch=sm_80" picks a chip.')]

# Each command imports what only it needs, for the sake of start-up time.


def _show_version(wanted: bool) -> None:
    if wanted:
        print(tw.__version__)
        raise typer.Exit


def _refuse_inputs(output: Path, inputs: Iterable[str | Path]) -> None:
    for each in inputs:
        if output.exists() and os.path.exists(each) and output.samefile(each):
            raise ArgumentError(f"the output would overwrite the input {each}", help="name another file with -o")


def _refuse_all_but_a_page(output: Path) -> None:
    """A script may import or read any file, so only one that is named or begins like a page is replaced."""
    if output.is_file() and output.suffix.lower() not in (".html", ".htm"):
        with output.open("rb") as file:
            if not b"<!doctype html".startswith(file.read(14).lower()):
                raise ArgumentError(
                    f"the page would overwrite {output}, which is no HTML page", help="name another file with -o"
                )


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@_runs_a_script
def run(script: Script, arguments: Arguments = None, module: IsModule = False, target: TargetName = "auto") -> None:
    """Run a script, with Tilewright behind the names `tilelang` and `tvm`."""
    scripts.choose_target(target)
    scripts.run_script(script, arguments or (), is_module=module)


@_runs_a_script
def bench(script: Subject, arguments: Arguments = None, module: IsModule = False, target: TargetName = "auto") -> None:
    """Run a script, and then time each kernel and engine that it called, beside PyTorch."""
    from tilewright.cli.bench import print_times
    from tilewright.cli.watching import subjects_of

    scripts.choose_target(target)
    print_times(subjects_of(script, arguments or (), is_module=module))


@_runs_a_script
def explain(
    script: Subject,
    arguments: Arguments = None,
    module: IsModule = False,
    target: TargetName = "auto",
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The page.")] = Path("explain.html"),
    slowest_first: Annotated[bool, typer.Option("--slowest-first", help="Sort the launches by their time.")] = False,
) -> None:
    """Run a script, and then describe its kernels and engines in one HTML page."""
    from tilewright.cli.page import page
    from tilewright.cli.watching import subjects_of

    output = output.absolute()  # The script may change the working folder.
    _refuse_inputs(output, [script, *(word.rpartition("=")[2] for word in arguments or ()), *(arguments or ())])
    _refuse_all_but_a_page(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    scripts.choose_target(target)
    text = page(Path(script).name, subjects_of(script, arguments or (), is_module=module), slowest_first=slowest_first)
    with replacing(output) as file:
        file.write(text.encode())
    print(f"wrote {output}")


@app.command("compile")
def compile_export(
    export: Annotated[Path, typer.Argument(help="A .pt2 file from torch.export.save.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, EXPORT ending in .engine.")] = None,
    library: Annotated[Path | None, typer.Option(help="Write a C library into this folder.")] = None,
    name: Annotated[str | None, typer.Option(help="The library's name. By default, its folder's.")] = None,
    target: TargetName = "auto",
) -> None:
    """Compile an exported model for all the shapes that it takes, as a saved engine or a C library."""
    from tilewright.cli.exports import engine_of_export
    from tilewright.executor.library.writer import library_name
    from tilewright.executor.saved.engine import describe

    if library is not None:
        name = library_name(library, name)
    elif name is not None:
        raise ArgumentError("--name names a C library", help="add --library FOLDER")
    else:
        output = output or export.parent / f"{export.stem}.engine"
    if output is not None:
        _refuse_inputs(output, [export])
    scripts.choose_target(target)
    engine, _, _ = engine_of_export(export, keeps_ranges=True)
    summary = str(engine.report()).splitlines()[0]
    if library is not None:
        engine.export_library(library, name)
        print(f"wrote {name}.h, lib{name}.so, {name}.safetensors and {name}_source in {library}: {summary}")
    if output is not None:
        engine.save(output)
        print(f"wrote {output}: {summary}")
        if output.is_file():
            print(describe(output))


@app.command()
def show(engine: Annotated[Path, typer.Argument(help="A saved engine.")]) -> None:
    """Say what a saved engine runs on, and which arguments it takes."""
    from tilewright.executor.saved.engine import describe

    print(describe(engine))


@app.command()
def doctor() -> None:
    """Check the GPU, the driver, NVRTC and the C++ compiler, and say how to mend each."""
    from tilewright.cli.doctor import examine, working_targets

    findings = examine()
    for finding in findings:
        verdict = typer.style("ok ", fg="green") if finding.is_fine else typer.style("no ", fg="red")
        typer.echo(f"{verdict} {finding.subject:14}" + finding.text.replace("\n", "\n" + " " * 18))
    targets = working_targets(findings)
    print(f"\nTargets that work here: {', '.join(targets) or 'none'}")
    raise typer.Exit(0 if targets else 1)


@app.command("cache")
def show_cache(clear: Annotated[bool, typer.Option("--clear", help="Delete every entry.")] = False) -> None:
    """Show the disk cache's folder and size, or empty it."""
    if clear:
        cache.trim(0)
    sizes = [status.st_size for status in cache.entries().values()]
    print(f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {cache.limit() >> 20} MiB")


@app.command()
def demo() -> None:
    """Compile a fused kernel and a small model, check them against PyTorch, and time them."""
    from tilewright.cli.demo import run_demo

    run_demo()


def main() -> None:
    try:
        app(prog_name="tilewright")
    except (tw.TilewrightError, OSError) as error:
        sys.exit(f"error: {error}")
