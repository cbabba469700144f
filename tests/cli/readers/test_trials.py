"""Tests of scoring Kaldi's and VoxCeleb's trial lists."""

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.trials import score_trials
from tests.cli.dataset_files import write_file

UTT2SPK = "id1-a-01 id1\nid1-b-01 id1\nid1-b-02 id1\nid2-c-01 id2\n"
PATH_TABLE = "path\n/vox/id1/a/01.wav\n/vox/id1/b/01.wav\n/vox/id1/b/02.wav\n/vox/id2/c/01.wav\n"
KALDI_TRIALS = "id1-a-01 id1-b-02 target\nid1-a-01 id2-c-01 nontarget\n"
VOXCELEB_TRIALS = "1 id1/a/01.wav id1/b/02.wav\n0 id1/a/01.wav id2/c/01.wav\n"
EMBEDDINGS = np.array([[2, 0], [0, 9], [3, 4], [-4, 3]], np.float16)


@pytest.fixture
def score(tmp_path):
    def score(trial_text, table_text=UTT2SPK, **options):
        np.save(tmp_path / "e.npy", EMBEDDINGS)
        table_path = write_file(tmp_path / ("utt2spk" if table_text == UTT2SPK else "a.csv"), table_text.encode())
        options = DataOptions(embeddings=tmp_path / "e.npy", **options)
        trials = score_trials(write_file(tmp_path / "trials", trial_text.encode()), table_path, options)
        assert trials.is_genuine.tolist() == [True, False]
        return trials.scores.tolist()

    return score


@pytest.mark.parametrize(
    ("trial_text", "table_text"),
    [
        (KALDI_TRIALS, UTT2SPK),
        (VOXCELEB_TRIALS, UTT2SPK),
        (KALDI_TRIALS, PATH_TABLE),
        (VOXCELEB_TRIALS, PATH_TABLE),
        ("utt1,utt2,target\r\n" + KALDI_TRIALS.replace(" ", ",").replace("target", "TARGET"), UTT2SPK),
        ("enroll\ttest\tside\tkey\nid1-a-01\tid1-b-02\ta\ttgt\nid1-a-01\tid2-c-01\ta\timp\n", UTT2SPK),
        ("0 2 1\n0 3 0\n", "utt,speaker\n0,a\n1,a\n2,a\n3,b\n"),
    ],
)
def test_score_trials_accepts_format_variant(score, trial_text, table_text):
    assert score(trial_text, table_text) == pytest.approx([0.6, -0.8])


def test_score_trials_enrolls_speaker_without_test_utterances(score):
    assert score("id1 id1-b-02 target\nid1 id2-c-01 nontarget\n") == pytest.approx([1.4 / 2**0.5, -0.2 / 2**0.5], 1e-5)


def test_score_trials_requires_option_for_two_id_columns(score):
    table_text = "row,utt\n2,5\n3,4\n4,3\n5,2\n"
    with pytest.raises(InputError, match=r"both 'row' and 'utt' .*--id-column"):
        score("5 3 1\n5 2 0\n", table_text)
    assert score("5 3 1\n5 2 0\n", table_text, id_column="utt") == pytest.approx([0.6, -0.8])


@pytest.mark.parametrize(
    ("trial_text", "table_text", "message"),
    [
        ("id9-a-01 id9-a-02 target\n" + KALDI_TRIALS, UTT2SPK, "line 1: .*'id9-a-01'; .*no such sample"),
        (KALDI_TRIALS + "id1-a-01 id1-b-01 maybe\n", UTT2SPK, "line 3: .*target or nontarget"),
        ("id1-a-01 id1-b-02\nid1-a-01 id2-c-01\n", UTT2SPK, "no column of labels"),
        ("id1-a-01 id1-b-02 target\n", UTT2SPK, "needs both genuine and impostor"),
        ("id2 id2-c-01 target\nid1 id2-c-01 nontarget\n", UTT2SPK, "'id2'; .*no enrollment samples"),
        ("1 01.wav 02.wav\n0 01.wav 01.wav\n", PATH_TABLE, "matches both line 2 and line 3"),
        ("x1 x2 target\nx1 x3 nontarget\nx2 x3 target\n", UTT2SPK, "no column of .*utt2spk contains the names"),
    ],
)
def test_score_trials_rejects_invalid_list(score, trial_text, table_text, message):
    with pytest.raises(InputError, match=message):
        score(trial_text, table_text)
