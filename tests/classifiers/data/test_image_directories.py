"""Loading image directories: decoding, resizing, class subdirectories and invalid files."""

import io
import struct
import sys
import zlib

import cv2
import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import Image

import feint
from feint.classifiers.data.base import InputSpec
from feint.classifiers.data.dataset import Dataset
from feint.core.storage import read_store
from feint.demo.classifier import MODEL
from tests.classifiers.victims import load_fashion_images

GRAY_PIXELS = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
RGB_PIXELS = np.stack([GRAY_PIXELS, 255 - GRAY_PIXELS, GRAY_PIXELS // 2], axis=-1)


def load_dataset(directory, input_spec=None, **settings):
    return Dataset(feint.Data(directory, **settings), input_spec or InputSpec())


def save_image(directory, name, pixels=RGB_PIXELS, **options):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(directory / name, **options)


def test_image_modes_and_formats_decode_to_the_same_pixels(tmp_path):
    image, indexed = Image.fromarray(RGB_PIXELS), Image.fromarray(GRAY_PIXELS // 5)
    indexed.putpalette(RGB_PIXELS.tobytes())
    save_image(tmp_path, "a.PNG")
    save_image(tmp_path, "b.bmp")
    save_image(tmp_path, "c.webp", lossless=True)
    save_image(tmp_path, "d.png", image.convert("RGBA"))
    save_image(tmp_path, "e.png", indexed, transparency=bytes([128] * 48))
    save_image(tmp_path, "f.TIFF", image.convert("CMYK"))
    dataset = load_dataset(tmp_path)
    assert all(np.array_equal(dataset.get_raw_input(index), RGB_PIXELS) for index in range(6))
    assert dataset.notes == ["2 of 6 images were read without transparency."]


@pytest.mark.parametrize("name", ["16-bit.png", "16-bit.tif", "16-bit.pgm"])
def test_16_bit_grayscale_images_are_scaled_to_8_bits(tmp_path, name):
    save_image(tmp_path, name, GRAY_PIXELS.astype(np.uint16) * 257)
    dataset = load_dataset(tmp_path)
    assert np.array_equal(dataset.get_raw_input(0), GRAY_PIXELS) and "scaled to 8 bits" in dataset.notes[0]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.tif", "a.jpg"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(
        tmp_path,
        name,
        np.rot90(RGB_PIXELS),
        exif=exif,
        lossless=True,
        **{"subsampling": 0} if "jpg" in name else {},
    )
    dataset = load_dataset(tmp_path)
    assert np.abs(dataset.get_raw_input(0).astype(int) - RGB_PIXELS).mean() < 5 and not dataset.notes


def test_images_are_converted_to_the_model_size_and_channels(tmp_path):
    images, labels = load_fashion_images(12)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        resized = (
            Image.fromarray(image.reshape(28, 28)).resize((56, 56) if index % 2 else (28, 28)).convert("RGB")
        )
        save_image(tmp_path / "data", f"{label}/{index}.png", resized)
    run = feint.evaluate(
        MODEL, tmp_path / "data", None, feint.Threat(eps=0.1), budget=1, out=tmp_path / "run"
    )
    assert run.form["shape"] == [28, 28] and run.clean_accuracy > 0.8
    with read_store(tmp_path / "run") as store:
        assert store["plan"]["model"] == MODEL.name
        assert store["plan"]["notes"][0].startswith("6 of 12 images were resized and center-cropped to 28×28")


@pytest.mark.parametrize(
    ("sizes", "input_spec", "settings", "shape"),
    [
        ([(6, 8), (6, 8), (9, 9)], InputSpec(), {}, (6, 8)),
        ([(6, 8), (7, 20), (9, 9)], InputSpec(), {}, (7, 7)),
        ([(300, 400), (500, 300)], InputSpec(), {}, (224, 224)),
        ([(6, 8)], InputSpec(size=(4, 4)), {"size": (3, 5), "channels": 3}, (3, 5, 3)),
        ([(6, 8)], InputSpec(size=(4, 4), resizes_inputs=True, channels=3), {}, (6, 8, 3)),
        ([(6, 8), (8, 6)], InputSpec(size=(4, 4), resizes_inputs=True), {}, (4, 4)),
    ],
)
def test_output_size_follows_precedence_rules(tmp_path, sizes, input_spec, settings, shape):
    for index, size in enumerate(sizes):
        save_image(tmp_path, f"{index}.png", np.zeros(size, np.uint8))
    dataset = load_dataset(tmp_path, input_spec, **settings)
    assert {dataset.get_raw_input(index).shape for index in range(len(sizes))} == {shape}


def test_resizing_matches_shorter_side_resize_then_center_crop(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (19, 32, 3), np.uint8))
    save_image(tmp_path, "a.png", image)
    expected = np.asarray(image.resize((13, 8), Image.Resampling.BICUBIC), int)[:, 2:10]
    assert np.abs(load_dataset(tmp_path, size=8).get_raw_input(0) - expected).max() <= 1


def test_unsupported_files_are_skipped_with_a_note(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/more/1.png", "preview.png", "__MACOSX/cat/1.png"):
        save_image(tmp_path, name)
    for name in (".DS_Store", "cat/._1.png", "cat/Thumbs.db", "dog/2.dng", "results.csv"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    (tmp_path / "old.csv").write_bytes("größe;n".encode("cp1252"))
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.labels.tolist() == [0, 0, 1]
    assert dataset.notes == [
        "Skipped as not supported images in a class subdirectory: "
        "dog/2.dng, old.csv, preview.png, results.csv.",
    ]


def test_class_subdirectories_match_model_class_names(tmp_path):
    input_spec = InputSpec(class_names=["zebra", "tabby, tabby cat", "ant", "Golden retriever"])
    for name in ("golden_retriever/1.png", "Tabby/1.png"):
        save_image(tmp_path, name)
    assert load_dataset(tmp_path, input_spec).labels.tolist() == [1, 3]
    save_image(tmp_path, "n0144/1.png")
    with pytest.raises(feint.FeintError, match=r"'n0144' is not among the class names \('zebra'"):
        load_dataset(tmp_path, input_spec)


def test_label_file_matching_is_case_insensitive(tmp_path):
    for name in ("a.png", "b.png", "c.png", "unlisted.png"):
        save_image(tmp_path, name)
    (tmp_path / "LABELS.CSV").write_text("File;Label\rA.PNG;Dog\r;\r b.png ; cat\rc.png;dog\r")
    dataset = load_dataset(tmp_path)
    assert (dataset.file_names, dataset.labels.tolist()) == (["a.png", "b.png", "c.png"], [1, 0, 1])
    assert dataset.notes == ["LABELS.CSV omits 1 of the directory's images."]


def test_starting_points_are_resized_to_the_input_size(tmp_path):
    save_image(tmp_path, "in/0/a.png", GRAY_PIXELS)
    save_image(tmp_path, "starts/1/a.png", np.full((20, 20, 3), 255, np.uint8))

    def classify_by_brightness(batch):
        return (batch.mean(axis=(1, 2)) > 200).astype(int)

    threat, starts = feint.Threat(access="label"), tmp_path / "starts"
    run = feint.evaluate(
        classify_by_brightness, tmp_path / "in", None, threat, budget=20, targets=[1], starts=starts
    )
    assert run.success_rate == 1


@pytest.mark.parametrize("byte_count", [0, 60])
def test_unreadable_image_error_names_the_file(tmp_path, byte_count):
    save_image(tmp_path, "good.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "good.png").read_bytes()[:byte_count])
    with pytest.raises(feint.FeintError, match=r"cannot read the image .*truncated\.png"):
        load_dataset(tmp_path).compute_fingerprint([0, 1])


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_decompression_bomb_is_rejected_before_decoding(tmp_path, side):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = bytearray(file.getvalue())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "bomb.png").write_bytes(png)
    with pytest.raises(feint.FeintError, match=r"bomb\.png has more than 80,000,000 pixels"):
        load_dataset(tmp_path)


def test_label_file_overrides_class_subdirectories_with_a_note(tmp_path):
    for name in ("cat/1.png", "dog/1.png"):
        save_image(tmp_path, name)
    (tmp_path / "guesses.csv").write_text("cat/1.png,dog\ndog/1.png,cat\n")
    assert load_dataset(tmp_path).notes == [
        "The labels are those in guesses.csv, not the subdirectory names."
    ]


def test_heic_image_orientation_is_applied(tmp_path):
    upright, exif = Image.fromarray(RGB_PIXELS).resize((128, 96)), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(upright.rotate(90, expand=True)).save(
        tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), quality=95
    )
    (tmp_path / "renamed.jpg").write_bytes((tmp_path / "IMG_1.HEIC").read_bytes())
    dataset = load_dataset(tmp_path)
    assert (
        all(np.abs(dataset.get_raw_input(index).astype(int) - upright).mean() < 5 for index in (0, 1))
        and not dataset.notes
    )


def test_missing_heic_decoder_error_names_the_extra(tmp_path, monkeypatch):
    save_image(tmp_path, "a.png")
    (tmp_path / "b.heic").touch()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(feint.FeintError, match=r"b\.heic needs pillow_heif.*\[heic\]"):
        load_dataset(tmp_path, limit=1)


@pytest.mark.parametrize("factor", [1, 16])
def test_16_bit_images_with_a_low_peak_are_rejected(tmp_path, factor):
    save_image(tmp_path, "scan.png", GRAY_PIXELS.astype(np.uint16) * factor)
    with pytest.raises(feint.FeintError, match=f"reach only {235 * factor} of 65535"):
        load_dataset(tmp_path)


def test_malformed_exif_data_emits_no_warning(tmp_path, recwarn):
    save_image(tmp_path, "a.jpg", exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert load_dataset(tmp_path).get_raw_input(0).shape == RGB_PIXELS.shape and not recwarn


def test_class_subdirectories_are_found_below_a_wrapper_directory(tmp_path):
    for name in ("photos/cat/1.png", "photos/dog/more/1.png"):
        save_image(tmp_path, name)
    assert load_dataset(tmp_path).class_names == ["cat", "dog"]
    assert load_dataset(tmp_path, class_names=["drawings", "photos"]).labels.tolist() == [1, 1]


def test_split_subdirectories_are_rejected_as_classes(tmp_path):
    for name in ("train/cat/1.png", "test/dog/1.png"):
        save_image(tmp_path, name)
    with pytest.raises(
        feint.FeintError, match=r"test, train, which are splits, not classes; pass one, such as .*test$"
    ):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("name", "channel_count"), [("a.png", 3), ("a.png", 4), ("a.tif", 3), ("a.ppm", 3)])
def test_16_bit_color_images_are_scaled_or_rejected(tmp_path, name, channel_count):
    pixels = np.full((4, 4, channel_count), 65535, np.uint16)
    pixels[..., :3] = 200 * 257
    cv2.imwrite(tmp_path / name, pixels)
    dataset = load_dataset(tmp_path)
    assert dataset.get_raw_input(0)[0, 0].tolist() == [200] * 3 and "scaled to 8 bits" in dataset.notes[0]
    pixels[..., :3] = 4000
    cv2.imwrite(tmp_path / name, pixels)
    with pytest.raises(feint.FeintError, match="of 65535, so they would be nearly black"):
        load_dataset(tmp_path)


def test_workbook_in_the_image_directory_supplies_the_labels(tmp_path):
    for name in ("a.png", "b.png"):
        cv2.imwrite(tmp_path / name, np.zeros((4, 4), np.uint8))
    pd.DataFrame({"file": ["a.png", "b.png"], "label": [7, 3]}).to_excel(tmp_path / "labels.xlsx")
    assert load_dataset(tmp_path).labels.tolist() == [7, 3]
