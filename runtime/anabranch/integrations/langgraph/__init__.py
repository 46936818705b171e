"""Runs an unchanged LangGraph graph in a branch. It needs the extra `langgraph`."""

from anabranch.integrations.langgraph.cache import BranchCache
from anabranch.integrations.langgraph.store import BranchStore

__all__ = ["BranchCache", "BranchStore"]
