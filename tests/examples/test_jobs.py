"""The whole jobs, from files to results, with their real weights."""

import runpy
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import gpuflow
from gpuflow.data.sources.numbers import with_numbers
from tests.examples.support import SMALL_SIDE, run_command
from tests.media.support import by_pyav, lines


@pytest.fixture(scope="module")
def reference(detect):
    pytest.importorskip("transformers")
    return runpy.run_path(str(detect.with_name("reference.py")))


def test_detect_agrees_with_pytorch_on_photos_of_any_size(detect, reference, photos, backend, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    shutil.copy(photos / "astronaut.png", folder)
    shutil.copy(photos / "chelsea.png", folder)
    Image.open(photos / "coffee.png").resize((1203, 801)).save(folder / "coffee.jpg", quality=95)
    Image.new("RGB", (40, 900)).save(folder / "empty.jpg")
    (exif := Image.Exif())[0x112] = 6
    turned = Image.open(photos / "motorcycle_left.png").transpose(Image.Transpose.ROTATE_90)
    turned.save(folder / "motorcycle.jpg", quality=95, exif=exif)
    params = {"batch": 3, "side": SMALL_SIDE, "largest": 1280}
    run_command(detect, backend, params, "-i", folder, "-o", tmp_path / "found.jsonl")

    found = lines(tmp_path / "found.jsonl")
    labels, kinds = (
        detect.with_name(name).read_text().splitlines() for name in ("objects.txt", "labels.txt")
    )

    def is_like(got, it):
        label, score, box, kind = got
        alike = reference["same_scores"]([score], [it]) and reference["same_boxes"]([np.array(box)], [it])
        return alike and label == labels[it.label] and kind in [kinds[number] for number in it.kinds]

    for line, main in zip(found, ["person", "cat", "cup", None, "motorcycle"], strict=True):
        photo = np.array(ImageOps.exif_transpose(Image.open(line["source"])))
        expected = reference["objects"](photo, np.array(photo.shape[:2]), SMALL_SIDE, 0.9, 16)
        got = list(zip(line["labels"], line["scores"], line["boxes"], line["kinds"], strict=True))
        assert reference["matches"](is_like, got, expected), line
        assert main in line["labels"] if main else not got
    assert "cat" in found[1]["kinds"][0] or found[1]["kinds"][0] == "tabby"


def test_the_check_of_detect_refuses_what_is_missing_added_or_moved(reference):
    box = np.float32([10, 10, 90, 50])
    sure, unsure = (reference["Object"](1, 0.9, (box + shift, 2), [], not shift) for shift in (0, 100))
    verdicts = [
        bool(reference["same_boxes"](boxes, [sure, unsure]))
        for boxes in ([box + 1], [box + 100, box], [], [box + 100], [box + 3], [box, box + 50])
    ]
    assert verdicts == [True, True, False, False, False, False]


def test_watch_looks_only_at_frames_with_motion(detect, photos, backend, tmp_path):
    av = pytest.importorskip("av")
    cat, cup = (Image.open(photos / f"{name}.png").resize((480, 320)) for name in ("chelsea", "coffee"))
    scenes = [cat, cat, cat, cup, cup, Image.new("RGB", cat.size), cat, cat]
    with av.open(clip := str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "10"}, width=480, height=320)
        for frame in [*map(av.VideoFrame.from_image, scenes), None]:
            container.mux(stream.encode(frame))
    watch, params = (
        detect.parents[1] / "watch/pipeline.yaml",
        {"height": 320, "width": 480, "side": SMALL_SIDE},
    )
    places = "-i", clip, "-o", f"annotated={tmp_path}/seen.mp4", "-o", tmp_path / "seen.jsonl"
    run_command(watch, backend, params, *places)

    seen, (frames, times) = lines(tmp_path / "seen.jsonl"), by_pyav(str(tmp_path / "seen.mp4"))
    assert [line["moved"] for line in seen] == [True, False, False, True, False, True, True, False]
    assert [line["time"] for line in seen] == pytest.approx(np.arange(8) / 10) == times
    assert ["cat" in line["labels"] for line in seen] == [scene is cat for scene in scenes]
    assert ["cup" in line["labels"] for line in seen] == [scene is cup for scene in scenes]
    assert seen[2]["boxes"] == seen[0]["boxes"] and seen[5]["kinds"] == []
    for line, frame in zip(seen, frames.astype(int), strict=True):
        green = frame[..., 1] - frame[..., ::2].max(-1) > 100
        assert green.any() == bool(line["boxes"])
        for left, top, right, _ in np.rint(line["boxes"]).astype(int):
            assert green[top + 1, left + 3 : right - 3].mean() > 0.9


def test_generate_gives_the_tokens_of_transformers(generate, backend, tmp_path):
    prompts = ["One, two, three, four, five,", "", "日本語", "The capital of France is the"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), "utf-8-sig")
    full_stop, new = 13, 12
    params = {"longest": 10, "new": new, "end": full_stop}
    flags = "-i", tmp_path / "prompts.txt", "--keep", "text", "-o", tmp_path / "text.jsonl"
    run_command(generate, backend, params, *flags)

    tokens = runpy.run_path(str(generate.with_name("reference.py")))["tokens"]
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    expected = [tokens(np.array(tokenizer.encode(it), int), new, full_stop) for it in prompts]
    found = [(line["text"], line["continuation"]) for line in lines(tmp_path / "text.jsonl")]
    assert found == list(
        zip(prompts, tokenizer.batch_decode(expected, skip_special_tokens=True), strict=True)
    )
    assert min(map(len, expected)) < max(map(len, expected)) == new and found[0][1].startswith(" six")


def test_generate_draws_each_prompt_its_own_tokens_among_the_likeliest(generate, backend):
    pipeline = gpuflow.load(generate, {"longest": 8, "new": 8, "temperature": 1.5, "top_k": 5})
    with pipeline.compile(backend) as executor:
        prompt = executor.defaults.sample("prompt")
        drawn = [
            it["continuation"]
            for it in executor.pieces(with_numbers({"prompt": prompt}, n) for n in (0, 1, 0))
        ]
    assert drawn[0].tolist() == drawn[2].tolist() != drawn[1].tolist()
    is_possible = runpy.run_path(str(generate.with_name("reference.py")))["is_possible"]
    ids = prompt.array[prompt.array > 0]
    assert all(is_possible(it, (ids, 8, 50256, 5)) for it in drawn)
    assert not all(is_possible(it, (ids, 8, 50256, 2)) for it in drawn)


def test_generate_is_one_loop_on_the_device_that_never_copies_its_cache(generate):
    (loop,) = (step for step in gpuflow.load(generate).plan().schedule.steps if step.bodies)
    assert loop.method.name == "graph loop"
    largest = max(use.region.buffer.nbytes for step in loop.inner() for use in step.op.uses)
    assert (
        len(
            {
                use.region.buffer
                for it in loop.inner()
                for use in it.op.uses
                if use.region.buffer.nbytes == largest
            }
        )
        == 1
    )
