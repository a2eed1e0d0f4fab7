"""Write a TCGA sheet again with a `site` column: the barcode's tissue source site."""

import csv
import sys
from pathlib import Path

with Path(sys.argv[1]).open(newline="") as file:
    rows = [row | {"site": row["slide_id"].split("-")[1]} for row in csv.DictReader(file)]
writer = csv.DictWriter(sys.stdout, rows[0])
writer.writeheader()
writer.writerows(rows)
