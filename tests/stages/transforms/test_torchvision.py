"""torchvision's steps in a loader, against torchvision's own results."""

import os
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from headrace.stages import Loader, open_data, patches
from headrace.stages import transforms as T
from headrace.store import DataStore
from headrace.trainer import Model, Trainer
from support.transforms import parcel_of, pixels

try:
    from torchvision import transforms as v1
    from torchvision import tv_tensors
    from torchvision.transforms import v2
except (ImportError, RuntimeError) as error:  # the latter if it was built for another torch
    pytest.skip(f"torchvision does not load: {error}", allow_module_level=True)

from headrace.stages.transforms._chain import Chain

PIXELS = pixels(8, 3, 20, 26)
PICTURES = [Image.fromarray(x.transpose(1, 2, 0)) for x in PIXELS]
MEAN, STD = (0.4, 0.5, 0.6), (0.5, 1.0, 2.0)
BICUBIC, NEAREST, LANCZOS = (v1.InterpolationMode(x) for x in ("bicubic", "nearest", "lanczos"))
either = pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])


def floats(tv):
    return [v1.ToTensor()] if tv is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def loaded(data, transforms, batch_size=8, **options):
    with Loader(data, batch_size, shuffle=False, transforms=transforms, **options) as loader:
        return torch.cat([x["samples"] if isinstance(x, dict) else x[0] for x in loader])


def pairs(images):
    return [(image, number) for number, image in enumerate(images)]


def assert_same(ours, recipe, images, error=1e-5):
    theirs = torch.stack([recipe(image) for image in images])
    torch.testing.assert_close(ours, theirs.as_subclass(torch.Tensor), atol=error, rtol=0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "cats"
    folder.mkdir()
    for number, picture in enumerate(PICTURES):
        picture.save(folder / f"{number}.png")
    return folder.parent


@either
@pytest.mark.parametrize(
    ("make", "built_in", "levels"),
    [
        (lambda tv: [], True, 0),
        (lambda tv: [tv.Resize(12), tv.CenterCrop(9)], True, 1),
        (lambda tv: [tv.Resize(12, BICUBIC, max_size=14)], True, 2),
        (lambda tv: [tv.RandomResizedCrop((9, 7), scale=(1, 1), ratio=(1.3, 1.3))], True, 1),
        (lambda tv: [tv.CenterCrop((25, 11)), tv.RandomHorizontalFlip(1), tv.RandomVerticalFlip(1)], True, 0),
        (lambda tv: [tv.RandomCrop((26, 30), (1, 2, 3, 4), fill=(9, 8, 7))], True, 0),
        (lambda tv: [tv.RandomCrop((24, 28), (1, 2), padding_mode="reflect")], True, 0),
        (lambda tv: [tv.Pad((1, 2, 3, 4), 7), tv.Compose([tv.Pad(2, padding_mode="edge")])], True, 0),
        (lambda tv: [tv.Pad(-2)], False, 0),
        (lambda tv: [tv.Pad(2, fill=7.5)], False, 0),
        (lambda tv: [tv.Resize(7, NEAREST), tv.Resize(9, LANCZOS)], False, 0),
        (lambda tv: [tv.CenterCrop(9), tv.RandomEqualize(1), tv.RandomHorizontalFlip(1)], False, 0),
        (lambda tv: [tv.Grayscale(3), lambda x: x.rotate(30), tv.CenterCrop(9)], False, 0),
    ],
)
def test_values_are_torchvisions(tv, make, built_in, levels, files):
    recipe = tv.Compose([*make(tv), *floats(tv), tv.Normalize(MEAN, STD)])
    assert Chain(recipe, 0).needs_seeder != built_in
    channels_last = PIXELS.transpose(0, 2, 3, 1)
    for data in open_data(files), {"samples": PIXELS}, pairs(PICTURES), pairs(channels_last):
        assert_same(loaded(data, recipe, processes=0), recipe, PICTURES, 1e-5 + 2 * levels / 255)


@either
@pytest.mark.parametrize("first", ["CenterCrop", "RandomSolarize"])
def test_grey_arrays_get_a_channel(tv, first):
    step = tv.CenterCrop(9) if first == "CenterCrop" else tv.RandomSolarize(99, 1)
    recipe, grey = tv.Compose([step, *floats(tv), tv.Normalize((0.1,), (0.3,))]), PIXELS[:, 0]
    for data in {"samples": grey}, pairs(grey):
        assert_same(loaded(data, recipe, processes=0), recipe, map(Image.fromarray, grey))


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(9, antialias=False), v2.ToImage(), v2.ToDtype(torch.float32)],
        [v2.Resize(9, NEAREST), v2.ToDtype(torch.float64, scale=True), v2.Normalize(MEAN, STD)],
        [v2.ConvertImageDtype(), v2.Pad(1, 1), v2.Normalize(torch.tensor(MEAN), STD), v2.Pad(1, 0.5)],
        [torch.nn.Sequential(v1.CenterCrop(9), torch.nn.Flatten(), v1.ConvertImageDtype(torch.float32))],
        [v1.ToPILImage(), v1.CenterCrop(9), v1.ToTensor()],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), v2.RandomHorizontalFlip(1)],
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_a_datasets_tensors_stay_tensors(steps, stored):
    recipe, tensors = v2.Compose(steps), torch.from_numpy(PIXELS)
    ours = loaded(pairs(tensors), recipe, processes=0, store=DataStore() if stored else None)
    assert_same(ours, recipe, tensors)


def test_each_step_gets_the_kind_of_object_that_it_would_in_torchvision():
    seen = []

    def kind_after(*steps, then=()):
        recipe = v2.Compose([*steps, lambda x: seen.append(x) or x, *then])
        loaded({"samples": PIXELS}, recipe, processes=0)
        return type(seen[-1])

    assert kind_after(v2.CenterCrop(9), v2.RandAugment(), then=[v2.ToImage()]) is Image.Image
    assert kind_after(v2.RandAugment(), v2.ToImage()) is tv_tensors.Image
    assert kind_after(v2.RandAugment(), v2.PILToTensor()) is torch.Tensor
    assert kind_after(v2.ToImage(), v2.RandAugment(), v2.ToPureTensor()) is torch.Tensor
    assert kind_after(T.CenterCrop(9)) is Image.Image


def test_a_clips_channels_are_normalised_and_not_its_frames():
    clips, step = torch.from_numpy(pixels(8, 3, 3, 6, 6, dtype=np.float32)), v1.Normalize(MEAN, STD)
    assert_same(loaded(pairs(clips), step, processes=0), step, clips)


@either
def test_jpeg_files_take_the_image_path(tv, tmp_path):
    """Only there is a JPEG decoded at a smaller size, which shows in the values."""
    for number, picture in enumerate(PICTURES):
        picture.resize((260, 200), Image.Resampling.NEAREST).save(tmp_path / f"{number}.jpg")
    theirs = [tv.RandomResizedCrop(8), tv.RandomHorizontalFlip(), *floats(tv), tv.Normalize(MEAN, STD)]
    ours = [T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(MEAN, STD)]
    assert torch.equal(loaded(open_data(tmp_path), tv.Compose(theirs)), loaded(open_data(tmp_path), ours))


def test_a_subclass_runs_as_itself():
    class CenterCrop(v1.CenterCrop):
        def forward(self, image):
            return image.crop((0, 0, *self.size))

    steps = [CenterCrop(9), v1.ToTensor()]
    assert_same(loaded({"samples": PIXELS}, steps, processes=0), v1.Compose(steps), PICTURES)


def test_the_conversion_after_an_unknown_step_is_left_for_the_device():
    steps = [v2.RandomCrop(9), v2.RandAugment(), *floats(v2), v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    (batch,) = Chain(steps, 0)(parcel_of({"samples": PIXELS}), defer=True)
    assert batch.columns["samples"].dtype == np.uint8
    assert len(batch.owed["samples"]) == 2


@either
def test_random_steps_have_torchvisions_distribution(tv):
    ramp = np.add.outer(np.arange(20) * 4, np.arange(26) * 6).astype(np.uint8)
    steps = [
        tv.RandomResizedCrop(8, scale=(0.3, 0.6), ratio=(1, 2)),
        tv.RandomHorizontalFlip(0.2),
        tv.RandomCrop(10, padding=(1, 0, 0, 0), pad_if_needed=True, fill=255),
        *floats(tv),
        tv.RandomErasing(0.7, scale=(0.2, 0.4), value=1),
    ]
    assert not Chain(steps, 0).needs_seeder
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = torch.stack([tv.Compose(steps)(Image.fromarray(ramp)) for _ in range(1000)])
    ours = loaded({"samples": np.tile(ramp, (1000, 1, 1))}, steps, 500)
    assert (ours.mean(0) - theirs.mean(0)).abs().max() < 0.06
    assert (ours.std(0) - theirs.std(0)).abs().max() < 0.04


def test_draws_depend_only_on_seed_epoch_and_position():
    def noise(image):
        return image + random.random() + np.random.rand()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    recipe = v1.Compose([v1.RandomCrop(9), v1.RandAugment(), v1.ToTensor(), noise])
    data, before = {"samples": np.tile(PIXELS[:1], (8, 1, 1, 1))}, states()
    expected = loaded(data, recipe)
    assert len(expected.unique(dim=0)) == 8
    for options in {"processes": 0}, {"processes": 2, "batch_size": 3}, {"workers": 0}, {"skip_bad": 1}:
        assert torch.equal(loaded(data, recipe, **options), expected)
    assert torch.equal(loaded(pairs([PICTURES[0]] * 8), recipe), expected)
    assert torch.equal(loaded(iter(pairs([PICTURES[0]] * 8)), recipe), expected)
    assert not torch.equal(loaded(data, recipe, seed=1), expected)
    assert states() == before


def test_unknown_steps_run_in_workers(files):
    process = v2.Lambda(lambda _: torch.tensor(os.getpid()))
    for data in open_data(files), {"samples": PIXELS}:
        assert os.getpid() not in loaded(data, process).tolist()


def test_views_and_other_fields_are_batched_as_in_torch():
    view = v1.Compose([v1.CenterCrop(9), v1.ToTensor()])
    data = [(picture, number, f"{number}.png") for number, picture in enumerate(PICTURES)]
    loader = Loader(data, 8, shuffle=False, transforms=v1.Lambda(lambda x: [view(x), view(x)]))
    (first, second), labels, names = loader.peek()
    assert_same(first, view, PICTURES)
    assert torch.equal(first, second)
    assert (labels.tolist(), names[7]) == (list(range(8)), "7.png")


@pytest.mark.parametrize(
    "step", [v2.CutMix(), v2.RandomChoice([v2.MixUp()]), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()]
)
def test_steps_that_need_more_than_an_image_are_refused(step):
    with pytest.raises(TypeError, match="needs other samples or fields"):
        Loader({"samples": PIXELS}, 8, transforms=v2.Compose([v2.ToImage(), step]))


@pytest.mark.parametrize(
    "target",
    [
        PICTURES[0],
        np.zeros((20, 26), np.int64),
        {"objects": tv_tensors.BoundingBoxes([[0, 0, 5, 5]], format="XYXY", canvas_size=(20, 26))},
        [{"bbox": [0, 0, 5, 5]}],
    ],
)
@pytest.mark.parametrize("step", [v1.RandomHorizontalFlip(), v2.RandomApply([v2.RandomRotation(9)])])
def test_targets_that_would_not_move_with_the_image_are_refused(target, step):
    data = [(picture, target) for picture in PICTURES]
    with pytest.raises(ValueError, match="'labels' looks like a mask"):
        loaded(data, [step, v1.ToTensor()], processes=0)
    assert len(loaded(data, [v2.ColorJitter(0.1), v1.ToTensor()], processes=0)) == 8


@pytest.mark.parametrize("mode", ["P", "RGBA", "I;16"])
def test_other_modes_are_refused_unless_torchvision_runs_every_step(mode):
    images = [picture.convert("L").convert(mode) for picture in PICTURES]
    steps = [v1.CenterCrop(9), v1.ToTensor()]
    with pytest.raises(TypeError, match=f"'{mode}'.*Convert them"):
        loaded(pairs(images), steps, processes=0)
    recipe = v1.Compose([v1.Lambda(lambda x: x), *steps])
    assert_same(loaded(pairs(images), recipe, processes=0), recipe, images)


def test_v2s_to_tensor_scales_only_what_is_no_tensor_yet():
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        step = v2.ToTensor()
    for images in PICTURES, list(torch.from_numpy(PIXELS)):
        assert_same(loaded(pairs(images), step, processes=0), step, images)


def test_bands_that_may_come_first_or_last_and_masks_are_refused():
    from torchvision import tv_tensors

    with pytest.raises(ValueError, match=r"shape \(16, 16, 6\).*Put channels first"):
        Loader(np.zeros((2, 16, 16, 6), np.uint8), 2, transforms=[v2.ToImage(), v2.CenterCrop(4)]).peek()
    masks = torch.utils.data.Subset([tv_tensors.Mask(torch.ones(1, 9, 9, dtype=torch.uint8))], [0])
    with pytest.raises(TypeError, match="Mask"):
        Loader(masks, 1, transforms=[v2.Resize((7, 7))], processes=0).peek()


@either
def test_tiles_that_they_turn_at_random_are_not_stitched(tv, tmp_path):
    def stitch(step):
        loader = Loader(patches(PIXELS / 255, (10, 13)), 8, transforms=[step], processes=0)
        model = Model(torch.nn.Identity(), lambda module, batch: 0)
        Trainer({"predict": loader}).predict(model, tmp_path / "out", stitch=True)

    stitch(tv.ColorJitter(0.1))
    for step in (tv.RandomRotation(30), tv.RandomApply([tv.RandomPerspective()]), tv.RandAugment()):
        with pytest.raises(ValueError, match="turns its tiles at random"):
            stitch(step)
