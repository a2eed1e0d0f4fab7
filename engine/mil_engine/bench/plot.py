"""`mil-bench`'s plot. Pillow draws it, since a scanner PC has no plotting library."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from mil_engine.outputs.pictures import COLOURS

LEFT, BAR, ROW = 280, 620, 26


def bench_plot(rows: Sequence[dict[str, Any]], hardware: str) -> Image.Image:
    """Bars of patches per second for each trial, and of the first trial's head latency against bag size."""
    rates = [
        (
            f"{row['backend']} {row['precision']}, {row['mode']}" if not shade else "",
            f"{row[key]:,.0f} {name}",
            row[key],
            shade,
        )
        for row in rows
        for shade, (key, name) in enumerate(
            [
                ("patches_per_s", "whole slide"),
                ("encoder_only_per_s", "encoder alone"),
                ("reader_only_per_s", "reader alone"),
            ]
        )
    ]
    heads = [
        (f"{int(size):,} patches", f"{1000 * seconds:.1f} ms", seconds, 1)
        for size, seconds in rows[0]["heads_s"].items()
    ]
    picture = Image.new("RGB", (LEFT + BAR + 190, ROW * (len(rates) + len(heads) + 5)), "white")
    draw, font, top = ImageDraw.Draw(picture), ImageFont.load_default(15), ROW // 2
    for title, bars in ((f"Patches per second on {hardware}", rates), (f"Heads, on {rows[0]['backend']}", heads)):
        draw.text((12, top), title, "black", font)
        longest = max(value for _, _, value, _ in bars)
        for label, text, value, shade in bars:
            top += ROW
            right = LEFT + BAR * value / longest
            draw.rectangle((LEFT, top, right, top + ROW - 6), tuple(COLOURS[30 + 80 * shade].tolist()))
            draw.text((24, top), label, "black", font)
            draw.text((right + 8, top), text, "black", font)
        top += 2 * ROW
    return picture
