"""Time and peak memory of the commands on large files, under Linux. See docs/benchmarks.md.

python scripts/benchmarks/files.py   (it writes about 5 GB into a temporary folder)
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from measure import command_cost, in_fresh_process, print_row


def write_files(folder):
    rng = np.random.default_rng(0)
    numbers, target = rng.normal(size=(1_000_000, 45)), rng.integers(5, size=1_000_000)
    frame = pd.DataFrame((numbers + 0.3 * rng.normal(size=(5, 45))[target]).round(6)).add_prefix("x")
    frame = frame.assign(**{f"c{i}": rng.choice(list("abcdefgh"), len(frame)) for i in range(4)}, label=target)
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), folder / "million.csv", options)
    header, _, body = (folder / "million.csv").read_text().replace('"', "").partition("\n")
    for name, copies in (("million.csv", 1), ("ten-million.csv", 10)):
        with (folder / name).open("w") as file:
            file.writelines([header, "\n", *[body] * copies])
    wide = pd.DataFrame(rng.normal(size=(50, 20_000)).round(4)).add_prefix("x").assign(label=np.arange(50) % 2)
    wide.to_csv(folder / "wide.csv", index=False)
    classes = np.arange(150_000) % 50_000
    features = rng.normal(size=(50_000, 32))[classes] + 0.5 * rng.normal(size=(150_000, 32))
    np.savez(folder / "classes.npz", features=features.astype(np.float32), target=classes)


def command(what, folder, words):
    print_row(what, *command_cost(words, folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_files, Path(folder))
        print_row("Command", "Time", "Peak memory", header=True)
        command(
            "train on a CSV of 1,000,000 rows and 50 columns",
            folder,
            "train data=file data.path=million.csv data.target=label out=a",
        )
        command("predict 1,000,000 rows", folder, "predict model=a input=million.csv output=out.csv")
        command("predict 10,000,000 rows", folder, "predict model=a input=ten-million.csv output=out.csv")
        command(
            "train on 50 rows and 20,000 columns", folder, "train data=file data.path=wide.csv data.target=label out=c"
        )
        command("predict those", folder, "predict model=c input=wide.csv output=wide-out.csv")
        command(
            "train 50,000 classes: 150,000 rows, 32 features, one epoch of sgd",
            folder,
            "train data=file data.path=classes.npz fit=sgd fit.batch_size=1024 trainer.max_epochs=1 out=b",
        )
