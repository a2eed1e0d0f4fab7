"""Does smoothing by [1, 2, 1] / 4 help an encoder, as scanned and once the scan is blurred and compressed again?

It takes two patches of the encoder's own size from each small labelled image, such as GlaS's fields. A logistic
regression learns from those as scanned, and is judged on other patients.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from both_ways import print_table
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder

BLUR_PX, QUALITY = 1.0, 60


def rescanned(patch):
    stream = io.BytesIO()
    Image.fromarray(patch).filter(ImageFilter.GaussianBlur(BLUR_PX)).save(stream, "JPEG", quality=QUALITY)
    return np.asarray(Image.open(stream))


def figures(usual, soft, labels, patients):
    chances = np.zeros((2, len(labels)))
    for rest, held in LeaveOneGroupOut().split(usual, labels, patients):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000)).fit(
            usual[rest], labels[rest]
        )
        chances[:, held] = [model.predict_proba(each[held])[:, 1] for each in (usual, soft)]
    return {
        "AUC": f"{roc_auc_score(labels, chances[0]):.3f}",
        "AUC, rescanned": f"{roc_auc_score(labels, chances[1]):.3f}",
        "Move in probability": f"{np.ptp(chances, axis=0).mean():.3f}",
        "Move of the features, in sd": f"{np.sqrt(np.mean((soft - usual) ** 2) / usual.var(axis=0).mean()):.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="holds <slide_id>.tif")
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--encoder", nargs="+", required=True)
    given = parser.parse_args()
    rows, table = read_sheets(Sheets(given.labels)), []
    images = [tifffile.imread(given.images / f"{row.slide_id}.tif") for row in rows]
    labels, patients = (np.repeat([getattr(row, name) for row in rows], 2) for name in ("label", "case_id"))
    for name in given.encoder:
        network, recipe = load_encoder(EncoderChoice(name))
        px, half = recipe.patch_px, [(image.shape[0] // 2, image.shape[1] // 2) for image in images]
        usual = [
            image[y - px // 2 :, left:][:px, :px]
            for image, (y, x) in zip(images, half, strict=True)
            for left in (x - px, x)
        ]
        for network.smoothing in (False, True):
            features = (
                torch.cat([network(batch) for batch in torch.from_numpy(np.stack(patches)).split(8)]).numpy()
                for patches in (usual, list(map(rescanned, usual)))
            )
            table.append({"Encoder": name, "Smoothed": network.smoothing} | figures(*features, labels, patients))
            print(table[-1], flush=True)
    print_table(table)


if __name__ == "__main__":
    main()
