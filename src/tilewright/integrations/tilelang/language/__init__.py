"""TileLang's submodules of the language. This folder is on the path of `tilewright.language`."""
