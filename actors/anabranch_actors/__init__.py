"""Hosts a coordinator and its workers on Ray."""

from anabranch_actors.errors import HostError
from anabranch_actors.host import RayHost

__all__ = ["HostError", "RayHost"]
