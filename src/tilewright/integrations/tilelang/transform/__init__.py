"""The keys of `pass_configs`. TileLang's passes themselves are not supported."""

from tilewright.compiler.options import PassConfigKey
from tilewright.integrations.tilelang._unsupported import all_the_rest

from .simplify import simplify_prim_func

__all__ = ["PassConfigKey", "simplify_prim_func"]
__getattr__ = all_the_rest(__name__)
