from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from headrace.stages import transforms as T
from headrace.stages.transforms._chain import Chain
from support.transforms import parcel_of, pixels, transformed

RECIPE = [T.RandomCrop(8, 2), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize([0.4, 0.5, 0.6], 0.3)]
IMAGES = pixels(24, 3, 8, 8)


def unchanged(batch):
    return batch


def add_noise(sample, rng):
    return {"samples": sample["samples"] + rng.random(dtype=np.float32)}


def augmented(chain, positions, *, hold=np.asarray, **options):
    batches = chain(parcel_of({"samples": hold(IMAGES[positions])}, positions=positions, **options))
    return np.concatenate([batch.columns["samples"] for batch in batches])


@pytest.mark.parametrize("transforms", [RECIPE, [unchanged, *RECIPE], [*RECIPE, T.PerSample(add_noise)]])
@pytest.mark.parametrize("hold", [np.asarray, np.asfortranarray, list])
def test_values_depend_on_neither_grouping_nor_ranks_nor_threads(transforms, hold):
    chain = Chain(transforms, 7)
    whole = augmented(chain, np.arange(24))
    shares = [np.arange(rank, 24, ranks) for ranks in (1, 5, 24) for rank in range(ranks)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda share: augmented(chain, share, hold=hold, batch_size=4), shares)
    for share, result in zip(shares, results, strict=True):
        np.testing.assert_array_equal(result, whole[share], strict=True)


def test_seed_epoch_and_place_each_change_the_draws():
    cases = [(RECIPE, 0, 0), (RECIPE, 1, 0), (RECIPE, 0, 1), ([unchanged, *RECIPE], 0, 0)]
    results = [augmented(Chain(steps, seed), np.arange(24), epoch=epoch) for steps, seed, epoch in cases]
    assert len({result.tobytes() for result in results}) == 4


def test_ragged_rows_get_the_values_that_they_would_get_stacked():
    rows = [*IMAGES[:5], pixels(3, 9, 11)]
    ragged = transformed(RECIPE, samples=rows)["samples"]
    np.testing.assert_array_equal(ragged[:5], transformed(RECIPE, samples=IMAGES[:5])["samples"], strict=True)


def test_each_batch_decides_alone_whether_it_stacks():
    rows = [np.ones(length) for length in (2, 2, 2, 3, 4)]
    batches = Chain([T.ToFloat()], 0)(parcel_of({"samples": rows, "text": list("abcde")}, batch_size=2))
    assert [type(batch.columns["samples"]) for batch in batches] == [np.ndarray, list, np.ndarray]
    assert [(batch.step, batch.columns["text"]) for batch in batches] == [
        (0, ["a", "b"]),
        (1, ["c", "d"]),
        (2, ["e"]),
    ]


def test_pil_images_arrive_channels_first_except_in_per_sample():
    def mirror(sample, rng):
        return {**sample, "samples": sample["samples"].transpose(Image.Transpose.FLIP_LEFT_RIGHT)}

    batch = transformed(
        [T.PerSample(mirror), T.RandomHorizontalFlip(1, fields="samples")],
        samples=[Image.fromarray(image.transpose(1, 2, 0)) for image in IMAGES],
        labels=[Image.fromarray(image[0]) for image in IMAGES],
    )
    np.testing.assert_array_equal(batch["samples"], IMAGES, strict=True)
    np.testing.assert_array_equal(batch["labels"], IMAGES[:, :1], strict=True)


def test_a_function_sees_single_batches_and_may_return_anything_in_a_dict():
    def rework(batch):
        images = torch.from_numpy(batch["samples"])
        return {"samples": images.flatten(1), "count": len(images), "half": images.bfloat16()}

    batches = Chain([rework, T.ToFloat()], 0)(parcel_of({"samples": IMAGES, "x": IMAGES}, batch_size=10))
    assert [batch.columns["count"] for batch in batches] == [10, 10, 4]
    last = batches[-1].columns
    assert list(last) == ["samples", "count", "half"]
    assert last["half"].dtype == torch.bfloat16
    np.testing.assert_array_equal(last["samples"], IMAGES[20:].reshape(4, -1) / np.float32(255))


@pytest.mark.parametrize("alias", [lambda rows: rows, lambda rows: rows[:], torch.from_numpy])
def test_a_field_made_from_another_does_not_follow_its_later_changes(alias):
    flip = T.RandomHorizontalFlip(1, fields="samples")
    transforms = [lambda batch: {**batch, "responses": alias(batch["samples"])}, flip]
    batch = transformed(transforms, samples=IMAGES)
    np.testing.assert_array_equal(batch["responses"], IMAGES)
    np.testing.assert_array_equal(batch["samples"], IMAGES[..., ::-1])


def test_random_transforms_refuse_rows_that_no_longer_match_the_samples():
    def double(batch):
        return {"samples": np.concatenate([batch["samples"]] * 2)}

    assert len(transformed([double, T.ToFloat()], samples=IMAGES)["samples"]) == 48
    for later in (T.RandomHorizontalFlip(), T.PerSample(add_noise)):
        with pytest.raises(ValueError, match="48 rows for 24 samples"):
            transformed([double, later], samples=IMAGES)


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda batch: None, TypeError, r"returned None.*\nin transforms\[0\], <lambda>"),
        (lambda batch: batch["image"], TypeError, "of type ndarray"),
        (T.ToFloat(), ValueError, r"no field 'samples'.*\['image', 'text'\].*\nin transforms\[0\], ToFloat"),
        (T.ToFloat(fields="text"), TypeError, "holds the str 'a'"),
    ],
)
def test_failures_name_the_cause_and_the_transform(transform, error, message):
    with pytest.raises(error, match=message):
        transformed([transform], image=IMAGES[:2], text=["a", "b"])


def test_a_name_that_only_torchvision_has_gets_its_replacement():
    with pytest.raises(AttributeError, match=r"'ToTensor'. Use ToFloat\(\)"):
        _ = T.ToTensor
    assert not hasattr(T, "Sharpen")


def from_torchvision(name):
    return type(name, (torch.nn.Module,), {"__module__": "torchvision.transforms.v2"})()


async def awaited(batch):
    return batch


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([T.ToFloat], r"transforms\[0\] is the class ToFloat.*ToFloat\(\)"),
        ([T.ToFloat(), "flip"], r"transforms\[1\] is 'flip', which cannot be called"),
        (T.ToFloat(), "not a list"),
        ([awaited], "async"),
        ([from_torchvision("CutMix")], "CutMix needs other samples"),
    ],
)
def test_what_is_no_transform_is_refused_at_once(transforms, message):
    with pytest.raises(TypeError, match=message):
        Chain(transforms, 0)
