# `make run` builds the library, which takes Python, and then a program that does not.
PYTHON ?= python3
CFLAGS ?= -O2 -Wall

embed: embed.c minilm/libminilm.so
	$(CC) $(CFLAGS) -Iminilm -o $@ $< -Lminilm -lminilm -Wl,-rpath,'$$ORIGIN/minilm'

minilm/libminilm.so: minilm.pt2
	$(PYTHON) -m tilewright compile $< --library minilm --target cpu

minilm.pt2: export.py
	$(PYTHON) export.py

# sentences.txt has "A cat sleeps on the sofa.", "The kitten is napping on a couch." and "Interest rates rose again."
.PHONY: run
run: embed
	./embed < sentences.txt > embeddings.txt
