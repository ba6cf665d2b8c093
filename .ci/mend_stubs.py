"""Copy tensorrt-stubs to build/stubs, where mypy looks for them. As published, five of their lines are not Python."""

import re
from importlib import metadata
from pathlib import Path

STUBS = Path(__file__).resolve().parents[1] / "build" / "stubs"

for file in metadata.files("tensorrt-stubs") or ():
    if file.suffix == ".pyi":
        text = re.sub(r", in: ", ", in_: ", file.read_text())
        text = text.replace("= None, channel_axis: int)", "= None, channel_axis: int = ...)")
        (STUBS / file).parent.mkdir(parents=True, exist_ok=True)
        (STUBS / file).write_text(text)
