"""A broken workspace, and a real shell to fix it with."""

from drillyard.envs.devops.env import Devops
from drillyard.envs.devops.fault import Chain, Fault

__all__ = ["Chain", "Devops", "Fault"]
