"""The largest inputs accepted. Each is set above real use and listed in docs/inputs.md."""

SLIDE_SIDE_PX = 500_000
TILE_PIXELS = 4096 * 4096
GRID_CELLS = 2_000_000
PATCH_SIDE_PX = 8192
PATCHES = 200_000
FEATURE_WIDTH = 8192
SHEET_BYTES = 50_000_000
SHEET_ROWS = 500_000
PLAUSIBLE_MPP = (0.05, 50.0)
