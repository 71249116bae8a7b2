"""What `forge check` prints."""

import textwrap

from forge.util.logging import get_logger
from forge.util.text import printable

logger = get_logger(__name__)


class Checklist:
    """Prints results as they come, and counts the warnings for the closing line."""

    def __init__(self) -> None:
        self.warnings = 0

    def show(self, label: str, *lines: str, dataset: str | None = None) -> None:
        """Print lines beside a label. In a mixture, the first names its dataset."""
        for number, line in enumerate(lines):
            line = f"{dataset}: {line}" if dataset and not number else line
            print(printable(f"{'' if number else label:<9} {line}"), flush=True)

    def quote(self, heading: str, *texts: str) -> None:
        print(f"\n{printable(heading)}")
        for text in texts:
            print("\n" + textwrap.indent(printable(text), "  | ", lambda _: True), flush=True)

    def warn(self, message: str) -> None:
        """Point out something that lets the run start, but may keep it from learning or mislead."""
        self.warnings += 1
        logger.warning(printable(message))

    @property
    def verdict(self) -> str:
        if not self.warnings:
            return "The config is ready to run."
        warnings = "the warning" if self.warnings == 1 else f"the {self.warnings} warnings"
        return f"The config can run, but first see {warnings} above."
