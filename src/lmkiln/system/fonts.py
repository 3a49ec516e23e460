"""Fonts for matplotlib, whose own has no Chinese, Japanese, Korean or Indic letters."""

from contextlib import suppress

from matplotlib import font_manager

_USUAL = "DejaVu Sans"


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Installed fonts that together have the text's characters, and the characters that none has."""
    missing, families = {ord(letter) for letter in text if letter.isprintable()}, [_USUAL]
    plain = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    for font in sorted(plain, key=lambda font: (font.name != _USUAL, "Sans" not in font.name, font.name)):
        with suppress(OSError, RuntimeError):  # a font may be gone, or be only bitmaps
            usable = missing and not font.name.startswith("Last Resort")
            if known := usable and missing & font_manager.get_font(font.fname).get_charmap().keys():
                missing -= known
                families.append(font.name)
    return list(dict.fromkeys(families)), set(map(chr, missing))
