import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "agents.md"


def test_the_manuals_graph_runs_on_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    [source] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    exec(source, {"__name__": "__main__"})  # It asserts its own result.
