"""Puts the report in one file.

Invariant: stored text reaches the page only as JSON in which no tag can open, and page.js only ever
makes text nodes of it. Behind that, the page's policy allows its own script and style and no more.
"""

from base64 import b64encode
from hashlib import sha256
from importlib import resources
from string import Template

import msgspec

from anabranch.cli.report.survey import Survey


def render(data: Survey) -> bytes:
    script, style = _asset("timeline.js") + _asset("page.js"), _asset("page.css")
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}"
    encoded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    page = Template(_asset("page.html"))
    return page.substitute(policy=policy, style=style, script=script, data=encoded).encode()


def _asset(name: str) -> str:
    return resources.files("anabranch.cli.report").joinpath(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
