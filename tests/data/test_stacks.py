"""The pages of a TIFF are items."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuflow
from tests.data.support import assert_same, port, read
from tests.data.test_tiff import noise
from tests.media.support import clip, lines, passing, run
from tests.support import buffer, load

PAGES = noise("uint16", 7, 32, 48)


def stack(name, *levels):
    first, *others = (Image.new("L", (1, 1), level) for level in levels)
    first.save(name, save_all=True, append_images=others)


def found():
    return [
        (it["item"], os.path.basename(it["source"]), it.get("frame"), it["y"][0][0])
        for it in lines("y.jsonl")
    ]


def job(*flags):
    return run(passing([1, 1]), "-i", "x=in", "-o", "y=y.jsonl", *flags)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "bigtiff": True},
        {"compression": "zlib", "tile": (16, 16)},
        {"ome": True},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"truncate": True},
    ],
)
def test_every_page_is_an_item_and_a_cut_stack_is_refused(options):
    os.mkdir("in")
    tifffile.imwrite("in/a.tif", PAGES, **options)
    for source in "in", "in/a.tif":
        assert_same(np.array(read(source, port([32, 48], "uint16"))), PAGES)
    os.truncate("in/a.tif", os.path.getsize("in/a.tif") * 2 // 10)
    with pytest.raises(gpuflow.InputError, match=r"a\.tif: .*damaged or truncated"):
        read("in", port([32, 48], "uint16"))


@pytest.mark.parametrize(("mode", "compression"), [("L", "tiff_lzw"), ("P", "raw"), ("1", "group4")])
def test_the_pages_that_pillow_decodes(mode, compression):
    images = [Image.fromarray(it).convert(mode) for it in noise("uint8", 3, 8, 8, 3)]
    images[0].save("a.png", "TIFF", save_all=True, append_images=images[1:], compression=compression)
    assert_same(
        np.array(read("a.png", port([8, 8, 3], "uint8"))), np.array([it.convert("RGB") for it in images])
    )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("form", ["thumbnail", "subifds", "slide", "mask"])
def test_thumbnails_and_levels_are_no_items(form, count, caplog):
    with tifffile.TiffWriter("a.tif") as tiff:
        for page in PAGES[:count]:
            if form == "thumbnail":
                tiff.write(page[::4, ::4], subfiletype=1)
            tiff.write(page, subifds=form == "subifds" or None, tile=(16, 16) if form == "slide" else None)
            if form in ("subifds", "slide"):
                tiff.write(page[::2, ::2], subfiletype=int(form == "subifds"))
            if form == "mask":
                tiff.write(page > 9, subfiletype=4, photometric="mask")
    assert_same(np.array(read("a.tif", port([32, 48], "uint16"))), PAGES[:count])
    run(passing([32, 48], "uint16"), "-i", "a.tif", "-o", "y=y.npy")
    assert_same(np.load("y.npy"), PAGES[0] if count == 1 else PAGES[:2])
    assert not caplog.text


def test_one_plane_that_kept_the_description_of_its_stack():
    tifffile.imwrite("a.tif", PAGES[0], description="ImageJ=1.54\nimages=7\n", metadata=None)
    assert_same(np.array(read("a.tif", port([32, 48], "uint16"))), PAGES[:1])


def test_a_smaller_page_of_a_document_is_an_item():
    Image.new("L", (8, 8), 1).save("a.tif", save_all=True, append_images=[Image.new("L", (4, 4), 2)])
    assert [it.item() for it in read("a.tif", port([1, 1], "uint8", fit="stretch"))] == [1, 2]


def test_a_folder_gives_its_stacks_one_after_another():
    os.mkdir("in")
    stack("in/a.tif", 1, 2, 3), Image.new("L", (1, 1), 4).save("in/b.png"), stack("in/c.TIFF", 5, 6)
    job("--every", 2)
    assert found() == [(0, "a.tif", 0, 1), (1, "a.tif", 2, 3), (2, "b.png", 0, 4), (3, "c.TIFF", 0, 5)]
    assert "time" not in lines("y.jsonl")[0]
    run(passing([1, 1], batch=4), "-i", "in", "-o", "y=out/", "--items", 5)
    assert [np.load(it).item() for it in sorted(Path("out").glob("*.npy"))] == [1, 2, 3, 4, 5]


def test_files_of_one_page_keep_their_names():
    os.mkdir("in")
    stack("in/a.tif", 1), stack("in/b.tif", 2)
    run(passing([1, 1]), "-i", "in", "-o", "y=out/")
    assert np.load("out/b.npy").item() == 2


def test_a_bad_page_is_skipped_alone_and_a_broken_list_of_pages_is_one_item():
    os.mkdir("in")
    pages = [Image.new("L", (side, side), level) for level, side in enumerate([1, 2, 1, 1, 1])]
    pages[0].save("in/a.tif", save_all=True, append_images=pages[1:])
    with tifffile.TiffFile("in/a.tif") as tiff:
        end = tiff.pages[3].offset + 1
    os.truncate("in/a.tif", end), stack("in/b.tif", 8, 9)
    skipped = str(job("--on-error", "skip")["skipped"])
    assert found() == [(0, "a.tif", 0, 0), (2, "a.tif", 2, 2), (4, "b.tif", 0, 8), (5, "b.tif", 1, 9)]
    assert "(in frame 1)" in skipped and "truncated from frame 3 on" in skipped


def test_resume_goes_on_within_a_stack_and_sees_a_changed_one():
    os.mkdir("in")
    stack("in/a.tif", 1, 2, 3), stack("in/b.tif", 4, 5)
    job("--items", 2)
    assert job("--resume")["items"] == 3 and [it[3] for it in found()] == [1, 2, 3, 4, 5]
    stack("in/b.tif", 6, 7, 8)
    assert job("--resume")["items"] == 3 and [it[3] for it in found()] == [1, 2, 3, 6, 7, 8]
    assert job("--resume")["items"] == 0


def test_resume_runs_again_what_was_not_numbered_by_pages():
    os.mkdir("in")
    stack("in/a.tif", 1), job(), stack("in/b.tif", 2, 3), job("--resume")
    assert found() == [(0, "a.tif", 0, 1), (1, "b.tif", 0, 2), (2, "b.tif", 1, 3)]


def test_a_stack_beside_a_clip():
    pytest.importorskip("av")
    nodes = [buffer(name, [1, 1], "uint8", fit="stretch") for name in ("y", "film")]
    pipeline, sources = (
        load(*nodes, inputs=["y", "film"], outputs=["y"]),
        {"y": "a.tif", "film": clip("a.mp4", 2)},
    )
    for levels in (1, 2), (3, 4):
        stack("a.tif", *levels)
        pipeline.process(sources, "y.jsonl", resume=True, backend="cpu")
        assert found() == [(0, "a.mp4", 0, levels[0]), (1, "a.mp4", 1, levels[1])]
    stack("a.tif", 1, 2, 3)
    with pytest.raises(gpuflow.InputError, match="'film' from video has 2, and 'y' from stacks has more"):
        pipeline.process(sources, "y.jsonl", backend="cpu")


def test_a_stack_is_refused_where_one_image_is_expected():
    stack("a.tif", 1, 2)
    with gpuflow.load(passing([1, 1])).compile("cpu") as executor:
        for given in Path("a.tif"), Path("a.tif").read_bytes():
            with pytest.raises(gpuflow.InputError, match="a stack of pages"):
                executor.run({"x": given})
    with pytest.raises(gpuflow.SpecError, match=r"a\.tif: it is a stack of pages"):
        load(buffer("x", [1, 1], "uint8", init={"file": os.path.abspath("a.tif")}), outputs=["x"])


def test_a_volume_is_refused():
    tifffile.imwrite("a.tif", PAGES, volumetric=True, tile=(16, 16))
    with pytest.raises(gpuflow.InputError, match="volume of 7 planes"):
        read("a.tif", port([32, 48], "uint16"))
