"""Font fallback for characters that matplotlib's default font lacks, such as those of Chinese class names."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_DEFAULT_FAMILY = "DejaVu Sans"
_PLACEHOLDER_FAMILY_PREFIX = "Last Resort"  # matplotlib's font with a placeholder glyph for every character


def apply_fallback_fonts(figure: Figure) -> None:
    """Append to each text's font families the installed ones that have its other characters."""
    for text in figure.findobj(Text):
        families = dict.fromkeys(map(_find_font_family, text.get_text()))
        if fallbacks := [family for family in families if family and family != _DEFAULT_FAMILY]:
            text.set_fontfamily([_DEFAULT_FAMILY, *fallbacks])


@cache
def _find_font_family(character: str) -> str | None:
    """Return the default family if it has `character`, else an installed one that does, else None."""
    if character.isascii():
        return _DEFAULT_FAMILY
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.name != _DEFAULT_FAMILY, font.name)
    )
    for font in fonts:
        if (font.style, font.weight) == ("normal", 400) and not font.name.startswith(
            _PLACEHOLDER_FAMILY_PREFIX
        ):
            with suppress(OSError, RuntimeError):  # matplotlib's cached font list may name a removed file
                if font_manager.get_font(font.fname).get_char_index(ord(character)):
                    return font.name
    return None
