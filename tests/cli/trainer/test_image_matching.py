"""Tests of matching images by name."""

import numpy as np
import pytest

from fastloss.cli.trainer.image_matching import compute_image_mapping


@pytest.mark.parametrize(
    "new_names",
    [
        ["/x/b/1.png", "/y/c/1.png", "/x/a/1.png"],  # the directory has a new subtree
        ["/data/faces/x/b/1.png", "/data/faces/x/c/1.png", "/data/faces/x/a/1.png"],  # a table of its images
    ],
)
def test_compute_image_mapping_matches_directory_with_its_new_version(new_names):
    old_names = np.array(["/x/a/1.png", "/x/a/2.png", "/x/b/1.png"])
    assert compute_image_mapping(old_names, np.array(new_names)).tolist() == [2, -1, 0]
