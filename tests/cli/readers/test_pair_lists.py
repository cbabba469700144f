"""Tests of reading verification pairs from text files."""

from pathlib import Path

import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.formats import read_pairs
from tests.cli.dataset_files import encode_png, generate_images, write_file

PNG_BYTES = encode_png(generate_images(4, 1)[0][0])
AL_1, AL_2, BO_1 = "Al/Al_0001.jpg", "Al/Al_0002.jpg", "Bo/Bo_0001.png"
SPECIAL_NAME = "Al Bo, Jr/é 1.JPG"
GENUINE_PAIR, IMPOSTOR_PAIR = (AL_1, AL_2, True), (AL_1, BO_1, False)


@pytest.fixture
def parse_pairs(tmp_path):
    for name in (AL_1, AL_2, BO_1, SPECIAL_NAME):
        write_file(tmp_path / name, PNG_BYTES)

    def parse_pairs(text):
        """Read `text` as a pair list, and return (path, path, is_genuine) for each pair."""
        pairs = read_pairs(write_file(tmp_path / "pairs.txt", text.encode() if isinstance(text, str) else text))
        paths = [
            [Path(pairs.images.get_name(index)).relative_to(tmp_path).as_posix() for index in pair]
            for pair in pairs.image_indices
        ]
        return [(*pair, is_genuine) for pair, is_genuine in zip(paths, pairs.is_genuine, strict=True)]

    return parse_pairs


@pytest.mark.parametrize(
    "text",
    [
        f"{AL_1} {AL_2} 1\n{AL_1} {BO_1} 0\n",
        f"1 {AL_1} {AL_2}\n0 {AL_1} {BO_1}",
        f"\ufeff{AL_1}\t{AL_2}\t1\r\n\r\n{AL_1}\t{BO_1}\t-1\r\n",
        f"{AL_1}   {AL_2} \t1.0  \r{AL_1} {BO_1}   0.0\r",
        f"Pairs, 2024\n\nfirst;second;same\n{AL_1};{AL_2};TRUE;\n;;;\n{AL_1};{BO_1};False;\n",
        f"sep=;\n{AL_1};{AL_2};1,0\n{AL_1};{BO_1};0,0\n",
        f'a,b,same\n"{AL_1}", "{AL_2}", yes\na,b,same\n"{AL_1}", "{BO_1}", no\n',
        f"# pairs such as a.jpg b.jpg 1\n{AL_1}|{AL_2}|same\n# the others\n{AL_1}|{BO_1}|different\n",
        f"fold,a,b,same,remark\n1,{AL_1},{AL_2},1,\n1,{AL_1},{BO_1},0,hard one\n",
        f"{AL_1} {AL_2} 1\n{AL_1} {BO_1} 0\n".replace("/", "\\"),
        "1\t1\nAl\t1\t2\nAl\t1\tBo\t1\n",
        "name,imagenum1,imagenum2,\nAl,1,2,\nAl,1,Bo,1\n",
        "Al/Al_0001 Al/Al_0002 1\nAl/Al_0001 Bo/Bo_0001 0\n",
        "label,a,b\n1,Al_0001,Al_0002\n0,Al_0001,Bo_0001\n",
        "Al_0001.jpg 1\r\nAl_0002.jpg 1\r\nAl_0001.jpg 0\r\nBo_0001.png 0\r\n",
        "name,fold\nAl_0001,7\nAl_0002,7\nAl_0001,0\nBo_0001,0\n",
    ],
)
def test_read_pair_list_accepts_format_variant(parse_pairs, text):
    assert parse_pairs(text) == [GENUINE_PAIR, IMPOSTOR_PAIR]


def test_read_pair_list_stratifies_list_sorted_by_label(parse_pairs):
    genuine_lines = "".join(f"{AL_1} {fold}\n{AL_2} {fold}\n" * 3 for fold in range(1, 11))
    impostor_lines = f"{AL_1} 0\n{BO_1} 0\n" * 30
    assert parse_pairs(genuine_lines + impostor_lines) == ([GENUINE_PAIR] * 3 + [IMPOSTOR_PAIR] * 3) * 10


def test_read_pair_list_accepts_numeric_names_without_suffix(parse_pairs, tmp_path):
    for name in ("0.png", "1.png", "2.png"):
        write_file(tmp_path / name, b"")
    assert parse_pairs("1 2 1\n0 1 0\n") == [("1.png", "2.png", True), ("0.png", "1.png", False)]


def test_read_pair_list_accepts_names_with_spaces_and_commas(parse_pairs):
    text = f'{SPECIAL_NAME}\t{SPECIAL_NAME}\t1\n{AL_1},"{SPECIAL_NAME}",0'
    assert parse_pairs(text) == [(SPECIAL_NAME, SPECIAL_NAME, True), (AL_1, SPECIAL_NAME, False)]
    text = f"{AL_1};{SPECIAL_NAME};1E+00\n{AL_1};{AL_2};0.00e+00".replace("é", "e\u0301")
    assert parse_pairs(text) == [(AL_1, SPECIAL_NAME, True), (AL_1, AL_2, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no pairs"),
        (f"{AL_1} {AL_2} 1\n{AL_1} Bo/Bo_00", "line 2: 'Al/Al_0001.jpg Bo/Bo_00'"),
        (f"{AL_1} {AL_2}\n{AL_1} {AL_2} 1\n{AL_1} {BO_1} 0", "line 1"),
        (f"{AL_1} {AL_2} 1\n{AL_1} {BO_1} 2\n{AL_1} {BO_1} 0", "line 2: .* is '2'; expected 1 or 0"),
        (f"{AL_1} {AL_2} 1\n{AL_1} Cy/1.jpg 0", "line 2: there is no image .*Cy/1.jpg.*--pairs-root"),
        (f"{AL_1} {AL_2} 1\n{AL_2} {AL_1} 1", "needs both genuine and impostor pairs"),
        (f"0 {AL_1} {AL_2} 1\n1 {AL_1} {BO_1} 0", "2 columns that could be the label"),
        ("10\t300\nAl\t1\t2\nAl\t1\tBo\t1\n", "contains 2 pairs.*declares 6000"),
        (f"{AL_1} {AL_2} 1".encode("utf-16"), "UTF-8"),
        (PNG_BYTES, "UTF-8"),
        (f"{AL_1} 1\n{AL_2} 1\n{AL_1} 0", "line 3: this image is unpaired"),
        (f"{AL_1} 1\n{AL_1} 0\n{BO_1} 0\n{AL_2} 1", "line 2: the two lines of a pair"),
        (f"{AL_1} {AL_2} 1\n{AL_1} {BO_1} 0\n{AL_1} 1", "line 3"),
        ("Al_0001,Al_0002,\nAl_0001,Al_0002,1\nAl_0001,Bo_0001,0", "line 1"),
        ("Cy/1 Cy/2 1\nAl_0001 Al_0002 1\nAl_0001 Bo_0001 0", "line 1.*--pairs-root"),
    ],
)
def test_read_pair_list_rejects_invalid_list(parse_pairs, text, message):
    with pytest.raises(InputError, match=f"pairs.txt.*{message}"):
        parse_pairs(text)


def test_read_pair_list_resolves_images_under_root(tmp_path):
    paths = [write_file(tmp_path / "images" / name, b"") for name in (AL_1, AL_2, BO_1)]
    list_path = write_file(tmp_path / "list.csv", f"{AL_1},{AL_2},1\n{AL_1},{BO_1},0".encode())
    pairs = read_pairs(list_path, tmp_path / "images")
    expected = [str(paths[index]) for index in (0, 1, 0, 2)]
    assert [pairs.images.get_name(index) for index in pairs.image_indices.flat] == expected
