"""The plugin in the manual works as printed."""

import re
from pathlib import Path

from tests.support.server import run_cli


def test_the_example_plugin_answers(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    site = tmp_path / ".site"
    (site / "shout-0.dist-info").mkdir(parents=True)
    (site / "shout-0.dist-info/METADATA").write_text("Name: shout\nVersion: 0\n")
    (site / "shout-0.dist-info/entry_points.txt").write_text("[hostler]\nshout = shout\n")
    (site / "shout.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "loud.shout").touch()
    assert run_cli(tmp_path, "run", "loud", "hello there", PYTHONPATH=[site]).stdout == "HELLO THERE \n"
