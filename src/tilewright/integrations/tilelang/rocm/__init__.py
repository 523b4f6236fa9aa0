"""AMD's GPUs, which Tilewright does not compile for."""

from tilewright.integrations.tilelang._unsupported import all_the_rest

from . import target

__all__ = ["target"]
__getattr__ = all_the_rest(__name__)
