"""What programs ask before they choose AMD's path."""

from tilewright.integrations.tilelang._unsupported import all_the_rest

__getattr__ = all_the_rest(__name__)


def check_hip_availability() -> bool:
    return False
