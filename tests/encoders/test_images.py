import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import near, refusal, run, train
from PIL import Image
from tiny_encoders import image_encoder, photos

import manyheads as mh
from manyheads.encoders.kinds import open_encoder
from manyheads.io import images
from manyheads.pipeline import pretrained

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.filterwarnings("ignore::manyheads.DataWarning")]


@pytest.fixture(autouse=True)
def _tiny_default(in_tmp, monkeypatch):
    monkeypatch.setattr(pretrained, "IMAGE_ENCODER", image_encoder("tiny"))


def test_class_folders_take_the_two_commands(capsys):
    photos("photos")
    for junk in (".DS_Store", "red/._0.png", "red/.old/1.png", "__MACOSX/red/0.png", "red/notes.txt"):
        Path("photos", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", junk).write_text("no image")
    metrics = train("data=file", "data.path=photos")
    assert (metrics["classes"], metrics["rows"], metrics["test"]["accuracy"]) == (
        ["blue", "green", "red"],
        {"train": 24, "test": 6},
        1,
    )
    assert "Passed over 1 files that are not read as images: '.txt'" in capsys.readouterr().out
    assert pd.read_csv("run/predictions.csv").image[0] == "photos/blue/0.png"
    photos("new", 2, seed=1)
    shutil.rmtree("tiny")
    for source, count in (("new", 6), ("new/red", 2), ("new/blue/1.png", 1)):
        run("predict", "model=run", f"input={source}", "output=out.csv")
        said = pd.read_csv("out.csv")
        assert len(said) == count
        assert [Path(name).parent.name for name in said.image] == said.prediction.tolist()
    model = mh.load("run")
    assert model.predict([Path("new/red/0.png"), "new/blue/0.png"]).tolist() == ["red", "blue"]
    Path("new/red/0.png").rename("new/blue/wrong.png")
    assert mh.evaluate(model, "new", out="check")["accuracy"] == pytest.approx(5 / 6)
    assert '<div class="mistake"><img src="data:image/png' in Path("check/report.html").read_text()
    shutil.copy("photos/red/1.png", "photos/red/2.png")
    image_encoder("tiny")
    assert "data has changed" in refusal("repeat", "run=run", "out=again")


def test_a_table_of_paths_with_labels_and_other_columns():
    files = sorted(Path(photos("set/photos", 20)).rglob("*.png"))
    rows = pd.DataFrame({"file": [str(file.relative_to("set")) for file in files], "size": np.arange(60) % 2 * 5})
    rows["tags"] = [file.parent.name + "|big" * (row % 2) for row, file in enumerate(files)]
    rows.assign(file=rows.file.str.replace("/", "\\")).to_csv("set/a.csv", index=False)
    made = mh.train("set/a.csv", target="tags", method="multilabel")
    assert made.metrics["test"]["macro_f1"] == 1
    with pytest.raises(mh.InputError, match="holds only images"):
        made.model.predict("set/photos")
    with pytest.raises(mh.InputError, match="names of images that are not found"):
        mh.train(rows, target="tags", method="multilabel", encoder="tiny")
    files[3].unlink()
    with pytest.raises(mh.InputError, match=r"line 5, column 'file': .* is no file"):
        mh.train("set/a.csv", target="tags", method="multilabel")


def test_copies_of_a_picture_stay_on_one_side():
    for file in list(Path(photos("photos", 15)).rglob("*.png")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    rows = mh.train("photos", l2=0.1).predictions
    assert rows.groupby(rows.image.str.replace("copy of ", "")).split.nunique().max() == 1


def test_every_mode_and_rotation_reads_as_the_picture_that_is_shown():
    grey = np.add.outer(np.arange(12) * 8, np.arange(20) * 8).astype(np.uint8)
    upright = Image.fromarray(grey).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=exif, quality=100)
    upright.convert("L").save("grey.png")
    upright.quantize(method=Image.Quantize.MEDIANCUT).save("palette.gif")  # which keeps so few colours exactly
    upright.convert("CMYK").save("cmyk.jpg", quality=100)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.merge("LA", [Image.new("L", upright.size), Image.fromarray(255 - grey)]).save("clear.png")
    for name in ("turned.jpg", "grey.png", "palette.gif", "cmyk.jpg", "deep.png", "clear.png"):
        near(np.array(images.read_image(Path(name))), np.array(upright), 3)


def test_what_cannot_be_read_is_named(monkeypatch):
    photos("all/train")
    assert "seem to be splits and not classes" in refusal("train", "data=file", "data.path=all")
    Path("empty").mkdir()
    assert "folder with no images" in refusal("train", "data=file", "data.path=empty")
    Path("all/train/red/3.png").write_bytes(Path("all/train/red/3.png").read_bytes()[:200])
    assert "all/train/red/3.png cannot be read as an image" in refusal("train", "data=file", "data.path=all/train")
    Image.new("1", (12_000, 12_000)).save("all/train/red/3.png")
    assert "3.png has over 134,217,728 pixels" in refusal("train", "data=file", "data.path=all/train")


@pytest.mark.parametrize(("kind", "width"), [("ViTForImageClassification", 32), ("ResNetModel", 16), ("CLIPModel", 8)])
def test_each_family_gives_the_same_vectors_at_every_opening(kind, width, device):
    for size, name in (((3, 1), "flat.png"), ((30_000, 3), "strip.png")):
        Image.new("RGB", size, "red").save(name)
    folder = image_encoder("other", kind)
    first, second = (open_encoder(folder).to(device).embed([Path("flat.png"), Path("strip.png")]) for _ in range(2))
    assert first.shape == (2, width)
    near(first, second[::-1].copy(), 1e-4)


def test_fine_tuning_an_image_encoder():
    made = mh.train(photos("photos"), fit="finetune", encoder=image_encoder("other", "ResNetModel"), out="run")
    assert made.metrics["fit"]["epochs"] == 4
    near(mh.load("run").predict_proba("photos"), made.model.predict_proba("photos"), 1e-6)


def test_linked_folders_are_followed_but_not_in_a_circle():
    photos("photos"), photos("more", seed=1)
    Path("photos/red/more").symlink_to(Path("more/red").resolve())
    Path("photos/red/up").symlink_to(Path("photos").resolve())
    assert len(mh.train("photos", l2=0.1).predictions) == 40


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_wide_types_that_hold_bytes_are_not_black(dtype):
    grey = np.arange(256).reshape(16, 16)
    Image.fromarray(grey.astype(dtype)).save("wide.tiff")
    near(np.asarray(images.read_image(Path("wide.tiff")))[..., 0], grey, 0)


@pytest.mark.parametrize(("kind", "axes"), [("SegformerModel", (2, 3)), ("PoolFormerModel", (2, 3)), ("IJepaModel", 1)])
def test_a_map_or_patches_with_no_class_token_are_pooled(kind, axes):
    encoder, files = open_encoder(image_encoder("other", kind)), sorted(Path(photos("photos", 1)).rglob("*.png"))
    near(encoder.embed(files), encoder.network(**encoder.batch(files)).last_hidden_state.mean(axes), 1e-4)


def test_a_network_that_masks_at_random_is_refused():
    with pytest.raises(mh.InputError, match="another vector each time"):
        open_encoder(image_encoder("other", "ViTMAEModel"))


def test_a_flat_test_folder_and_a_narrow_range_of_16_bits_are_named():
    Path(photos("photos"), "blue").rename("photos/test")
    with pytest.raises(mh.InputError, match="'test', which seem to be splits"):
        mh.train("photos")
    Image.fromarray(np.linspace(420, 620, 64).reshape(8, 8).astype(np.uint16)).save("counts.png")
    with pytest.raises(mh.InputError, match="16-bit greys from only 420 to 620"):
        images.read_image(Path("counts.png"))
