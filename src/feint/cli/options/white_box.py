"""Options of a classifier's white-box reference."""

from dataclasses import dataclass
from typing import Annotated, Any

from feint.cli.options.common import create_option, drop_unset_options


@dataclass(frozen=True)
class WhiteBoxOptions:
    """The arguments `white_box` and `white_box_seconds` of `evaluate`."""

    white_box: Annotated[
        bool | None,
        create_option(
            "White-box reference",
            "Also attack a classifier's inputs that held with APGD, outside the budget.",
            "--white-box/--no-white-box",
            show_default="on",
        ),
    ] = None
    white_box_seconds: Annotated[
        float | None,
        create_option(
            "White-box reference",
            "Its time limit.",
            metavar="SECONDS",
            show_default="the search's time, at least 10",
        ),
    ] = None

    def create_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the options that were given."""
        return drop_unset_options(white_box=self.white_box, white_box_seconds=self.white_box_seconds)
