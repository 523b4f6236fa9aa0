"""Compares the CUDA and the launch lists of the benchmarks and examples between two commits, with no GPU.

    python tools/compare_cuda.py                          HEAD against the working tree
    python tools/compare_cuda.py main~3 main -k ops bert  two commits, and only cases with those words in their names
    python tools/compare_cuda.py --ignore-names --diff    up to identifiers and comments; show what differs

It exits with 1 if a case differs or fails. Each tree's output is kept in ~/.cache/tilewright-compare.
"""

import argparse
import difflib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tilewright-compare"
INPUTS, DUMPER = ("src", "benchmarks", "examples"), "tools/dump_cuda.py"

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_KERNEL = re.compile(r"^(\w+)\((?=.*\{$)", re.MULTILINE)
# A name is declared where it follows a type. Our code puts no space before a pointer's `*`, and one before an operator.
_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*"|'
    r"(?:(?<=\w )|(?<=\w[*&] ))(?<!return )(?P<declared>[A-Za-z]\w*)(?= =|[;,)\[])|"
    r"\w+(?:::\w+)*|[{}]"
)


def git(*arguments: str, **environment: str) -> bytes:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], env=os.environ | environment)


def working_tree() -> str:
    """Its name as a tree of git's, with the files that are not yet added."""
    with tempfile.TemporaryDirectory() as folder:
        git("add", "--", *INPUTS, DUMPER, GIT_INDEX_FILE=f"{folder}/index")
        return git("write-tree", GIT_INDEX_FILE=f"{folder}/index").decode().strip()


def without_names(source: str) -> str:
    """Drops comments, and numbers the names that the source declares. Types, intrinsics and helpers keep theirs."""
    source = _COMMENT.sub(lambda found: found[1] or "", source)
    names, numbers = ChainMap({name: f"kernel{n}" for n, name in enumerate(_KERNEL.findall(source))}), count()

    def renamed(token: re.Match[str]) -> str:
        if token["declared"]:
            names[token[0]] = f"v{next(numbers)}"
        elif token[0] == "{":
            names.maps.insert(0, {})
        elif token[0] == "}":
            del names.maps[0]
        return names.get(token[0], token[0])

    return "\n".join(line.rstrip() for line in _TOKEN.sub(renamed, source).splitlines() if line.strip())


@dataclass(frozen=True)
class Case:
    """A launch is the position of its kernel, and its scalar arguments."""

    kernels: list[str]
    launches: list[tuple[int, list[float]]]


class Tree:
    """One side of the comparison. A commit from before the dumper is driven by the working tree's."""

    def __init__(self, revision: str | None) -> None:
        self.label, self._name = revision or "the working tree", revision or working_tree()
        has_dumper = git("ls-tree", self._name, DUMPER)
        self._dumper = git("show", f"{self._name}:{DUMPER}") if has_dumper else (ROOT / DUMPER).read_bytes()
        versions = " ".join(map(version, ("torch", "transformers", "diffusers"))).encode()
        key = hashlib.sha256(git("ls-tree", self._name, *INPUTS) + self._dumper + versions).hexdigest()
        self._folder = CACHE / key[:16]
        self._folder.mkdir(parents=True, exist_ok=True)

    def _dump(self, *arguments: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(fileobj=io.BytesIO(git("archive", self._name, *INPUTS))) as archive:
                archive.extractall(folder, filter="data")
            Path(folder, "dump.py").write_bytes(self._dumper)
            settings = {"PYTHONPATH": f"{folder}/src", "TILEWRIGHT_CACHE_DIR": str(CACHE / "lowered")}
            settings |= {"TILEWRIGHT_TARGET": "sim", "TILEWRIGHT_VERIFY_IR": "1", "OMP_NUM_THREADS": "1"}
            command = [sys.executable, f"{folder}/dump.py", *arguments]
            return subprocess.check_output(command, env=os.environ | settings, text=True)

    def cases(self, words: Sequence[str]) -> dict[str, Case | None]:
        """Those with any of the words in their names. One that fails is None."""
        with FileLock(self._folder / "lock"):
            listing = self._folder / "cases.txt"
            done = {path.relative_to(self._folder).with_suffix("").as_posix() for path in self._folder.rglob("*.json")}
            names = listing.read_text("utf-8").split() if listing.exists() else None
            if names is None or any(name not in done and _is_chosen(name, words) for name in names):
                print(f"Generating the CUDA of {self.label}", file=sys.stderr)
                listing.write_text(self._dump(str(self._folder), *words), "utf-8")
        paths = {name: self._folder / f"{name}.json" for name in listing.read_text("utf-8").split()}
        chosen = {name: path for name, path in paths.items() if _is_chosen(name, words)}
        return {name: Case(**json.loads(path.read_bytes())) if path.exists() else None for name, path in chosen.items()}


def _is_chosen(name: str, words: Sequence[str]) -> bool:
    return not words or any(word in name for word in words)


def _title(source: str) -> str:
    found = _KERNEL.search(source)
    return found[1] if found else "kernel"


def _likeness(old: str, new: str) -> float:
    return difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).quick_ratio()


def differences(old: Case, new: Case, *, ignore_names: bool) -> Iterator[tuple[str, list[str]]]:
    """A summary and a diff for each difference. A changed kernel is paired with its closest namesake."""
    before, after = ([without_names(x) if ignore_names else x for x in case.kernels] for case in (old, new))
    gone = [(_title(source), text) for source, text in zip(old.kernels, before, strict=True) if text not in after]
    come = [(_title(source), text) for source, text in zip(new.kernels, after, strict=True) if text not in before]
    labels = {text: f"{_title(source)}#{n}" for n, (source, text) in enumerate(zip(old.kernels, before, strict=True))}
    titles = set(map(_title, new.kernels))
    for title, text in come:
        if candidates := [each for each in gone if each[0] == title or each[0] not in titles]:
            gone.remove(match := max(candidates, key=lambda each: _likeness(each[1], text)))
            labels[text] = labels[match[1]]
            yield f"{labels[text]} changed", _diff(match[1].splitlines(), text.splitlines())
        else:
            labels[text] = f"{title}#{len(labels)}"
            yield f"{labels[text]} is new", []
    yield from ((f"{labels[text]} is gone", []) for _, text in gone)
    first, second = (
        [f"{labels[x[n]]} {values}" for n, values in case.launches] for x, case in ((before, old), (after, new))
    )
    if first != second:
        yield f"the launches differ: {len(first)} before, {len(second)} after", _diff(first, second)


def _diff(old: Sequence[str], new: Sequence[str]) -> list[str]:
    return list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", nargs="?", default="HEAD")
    parser.add_argument("new", nargs="?", help="by default, the working tree")
    parser.add_argument(
        "-k", dest="words", nargs="+", default=[], help="ops/ programs/ examples/ models/ generate/ ..."
    )
    parser.add_argument("--ignore-names", action="store_true")
    parser.add_argument("--diff", type=int, nargs="?", const=40, default=0, metavar="LINES", help="of each difference")
    args = parser.parse_args()
    old, new = (Tree(revision).cases(args.words) for revision in (args.old, args.new))
    if not (names := list(old | new)):
        parser.error(f"no case has any of {args.words} in its name")
    same = 0
    for name in names:
        before, after = old.get(name), new.get(name)
        if before is None or after is None:
            print(f"{name}: failed, or is missing, {'before' if after else 'after' if before else 'on both sides'}")
        elif found := list(differences(before, after, ignore_names=args.ignore_names)):
            more = f"; and {len(found) - 4} more" * (len(found) > 4)
            print(f"{name}: {'; '.join(summary for summary, _ in found[-4:])}{more}")
            for summary, lines in found if args.diff else ():
                print("\n    ".join([f"  {summary}", *lines[: args.diff]]))
        else:
            same += 1
    print(f"{same} of {len(names)} cases are the same")
    return int(same < len(names))


if __name__ == "__main__":
    sys.exit(main())
