"""Runs stress.c on a library that is built again, by its own Makefile, under a sanitizer."""

import platform
import shutil
import subprocess
from pathlib import Path


def stress(folder, scratch, sanitizer, *, tensor_rounds, file_rounds):
    source = shutil.copytree(folder / f"{folder.name}_source", scratch / sanitizer)
    flags = f"-O0 -fsanitize={sanitizer} -fno-sanitize-recover=all"
    checked = flags.replace(",undefined", "")  # Kernels' integers may wrap, and their vectors be misaligned.
    shutil.copy(Path(__file__).with_name("stress.c"), source)
    rule = "stress: stress.c $(OBJECTS); $(CC) $(CFLAGS) -o $@ $^ -pthread -lm"
    (source / "Stress").write_text(f"include Makefile\n{rule}\n")
    options = f"CFLAGS={flags} -Wall -Wextra -Wno-unused-parameter -Werror", f"CXXFLAGS={checked} -O1"
    subprocess.run(["make", "-sf", "Stress", "stress", *options], cwd=source, check=True)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    unrandomised = ["setarch", platform.machine(), "-R"]
    prefix = unrandomised if subprocess.run([*unrandomised, "true"], capture_output=True).returncode == 0 else []
    arguments = folder / f"{folder.name}.safetensors", str(tensor_rounds), str(file_rounds)
    result = subprocess.run([*prefix, "./stress", *arguments], cwd=source, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", ""), result.stderr
