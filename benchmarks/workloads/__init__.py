from . import fields
from .core import WORKLOADS

__all__ = ["WORKLOADS", "fields"]
