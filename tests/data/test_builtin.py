import gzip
import hashlib
import importlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from helpers import near, write_digits

import manyheads as mh
from manyheads.data import tokens, toy2d, toy2d_tags

mnist = importlib.import_module("manyheads.data.mnist")  # the file, which the function of that name hides


def test_the_four_classes():
    data = toy2d(seed=0)
    points = data.test.features.view(4, 1000, 2)
    assert (data.classes, data.train.target.bincount().tolist()) == (list("ABCD"), [50] * 4)
    near(points.mean(1), [[-2.5, 0], [2.5, 0], [0, 2.8], [0, 0.6]], 0.07)
    near(points.std(1), torch.full((4, 2), 0.7), 0.05)


def test_a_point_has_no_tag_one_or_several():
    assert set(toy2d_tags(seed=0).train.target.sum(1).tolist()) >= {0, 1, 2}


def test_each_word_follows_its_context():
    data = tokens(context=2)
    rows = torch.cat([data.train.features[:3], data.train.target[:3, None]], 1)
    assert [" ".join(data.classes[i] for i in row) for row in rows] == [". . the", ". the cat", "the cat sleeps"]


@pytest.mark.parametrize(("place", "zipped"), [(".", True), (".", False), ("MNIST/raw", False)])
def test_idx_folders(tmp_path, place, zipped):
    images, digits = write_digits(tmp_path / place, zipped)
    data = mnist.mnist(str(tmp_path))
    near(data.train.features, images.flatten(1) / 255, 0)
    assert (data.test.target == digits).all()
    tagged = mnist.mnist(str(tmp_path), multilabel=True)
    assert tagged.classes == ["even", "five or more", "has a loop"]
    assert tagged.train.target[[1, 4, 6, 9]].int().tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 1], [0, 1, 1]]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kept", [3, 100])
def test_a_truncated_file_is_named(tmp_path, zipped, kept):
    write_digits(tmp_path, zipped)
    (path,) = tmp_path.glob("t10k-images*")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(mh.InputError, match=r"t10k-images.*(?i:fetch) it again"):
        mnist.mnist(str(tmp_path))


def test_a_header_that_promises_too_much(tmp_path):
    (path := tmp_path / "file").write_bytes(struct.pack(">II", 0x801, 2**32 - 1) + b"abc")
    with pytest.raises(mh.InputError, match="promises 4,294,967,295 values and holds 3"):
        mnist.read_idx(path, 1)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    write_digits(served := tmp_path / "served", zipped=True)
    sums = {path.stem: hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest() for path in served.iterdir()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(mnist, "MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(mnist, "CHECKSUMS", {name: sums[name] for name in mnist.CHECKSUMS})
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()


def test_it_is_downloaded_once(mirror):
    first = mnist.mnist()
    for path in mirror.iterdir():
        path.unlink()
    near(mnist.mnist().train.features, first.train.features, 0)


@pytest.mark.parametrize("fault", ["altered", "cut short", "absent"])
def test_a_bad_download_is_not_stored_and_the_message_says_what_to_put_where(mirror, tmp_path, fault):
    path = mirror / "train-labels-idx1-ubyte.gz"
    path.write_bytes(gzip.compress(b"other") if fault == "altered" else path.read_bytes()[:-9])
    if fault == "absent":
        path.unlink()
    with pytest.raises(mh.InputError, match=rf"train-labels.*Put train-images.* in {tmp_path}/cache/mnist"):
        mnist.mnist()
    assert [path.name for path in (tmp_path / "cache" / "mnist").iterdir()] == ["train-images-idx3-ubyte.gz"]
