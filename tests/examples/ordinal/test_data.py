"""Tests of the ordinal dataset readers."""

from examples.ordinal.data import load_face_ages
from tests.examples.comparison_helpers import write_gray_image


def test_load_face_ages_parses_utkface_names(tmp_path):
    for name in ("1_0_0_20161219140623097.jpg.chip.jpg", "116_1_3_20170120134744096.jpg", "61_1_20170109142408075.jpg"):
        write_gray_image(tmp_path / "2" / name, 0)
    assert sorted(load_face_ages(tmp_path).labels) == [1, 61, 116]


def test_load_face_ages_parses_cacd_names(tmp_path):
    for name in ("14_Ann_Lee_0001.jpg", "53_Ann_Lee_0002.jpg", "20_J.J._O'Neil_0001.jpg"):
        write_gray_image(tmp_path / name, 0)
    samples = load_face_ages(tmp_path)
    assert samples.labels.tolist() == [14, 20, 53]
    assert samples.person_ids.tolist() == ["Ann_Lee", "J.J._O'Neil", "Ann_Lee"]
