"""Tests of table reading. Each table parses correctly, or its error names the line and the option that resolves it."""

import tracemalloc

import numpy as np
import pytest

from fastloss.cli.errors import InputError
from fastloss.cli.readers.sample_tables import SampleTable
from fastloss.cli.trainer.comparison import build_parser

BASE_TABLE = "sex,length,age\nM,0.45,15\nF,1.5,7\nM,,9\n"
SITE_LINES = ["site,x,age,region", *(f"site {index % 3},{index / 100},{20 + index % 30},north" for index in range(100))]


@pytest.fixture
def read_samples(tmp_path):
    def read_samples(text, *arguments, encoding="utf-8"):
        """Read `text`, a string or a list of lines, as a table whose label column is "age"."""
        text = text if isinstance(text, str) else "\n".join(text)
        (tmp_path / "table.csv").write_text(text, encoding=encoding, newline="")
        options = build_parser("", "", "", 1, 1).parse_args(list(map(str, arguments)))
        sample_table = SampleTable(tmp_path / "table.csv", options, options.images)
        label_column = sample_table.table.require_column("age")
        return sample_table.build_samples(sample_table.table.parse_numbers(label_column), [label_column])

    return read_samples


def replace_lines(**replacements):
    """Return a copy of SITE_LINES, where for example line_7="..." replaces line 7."""
    return [replacements.get(f"line_{line_number}", line) for line_number, line in enumerate(SITE_LINES, 1)]


@pytest.mark.parametrize(
    "text",
    [
        BASE_TABLE,
        "\ufeff" + BASE_TABLE.replace("\n", "\r\n"),
        BASE_TABLE.replace(",", "\t"),
        BASE_TABLE.replace(",", ";").replace(".", ","),
        "sep=;\n" + BASE_TABLE.replace(",", ";"),
        "Shells, 2024\n\n" + BASE_TABLE.replace("\nF", "\n\n,,\nF") + ",,\n",
        "Shells,,\n" + BASE_TABLE,
        BASE_TABLE.replace("\n", ",\n"),
        'Sex , "LENGTH", Age\nm, 0.45, 15.0\nF, 1.5, 7\nM, N/A, +9',
        ",sex,length,age\n0,M,0.45,15\n1,F,1.5,7\n2,M,,9\n",
        "sex  length age\nM    0.45   15\nF    1.5    7\nM    ?      9\n",
        '"sex" "length" "age"\n"1" "M" 0.45 15\n"2" "F" 1.5 7\n"3" "M" NA 9\n',
        BASE_TABLE.replace("\nF", "\n# the females\nsex,length,age\nF"),
        BASE_TABLE.replace("M,", '"M" ,'),
        BASE_TABLE.replace("F,", '"F\n(checked)",'),
        "# " + BASE_TABLE,
    ],
)
def test_sample_table_reads_format_variant(read_samples, text):
    samples = read_samples(text)
    assert samples.labels.tolist() == [15, 7, 9]
    np.testing.assert_equal(samples.inputs, [[0, 1, 0.45], [1, 0, 1.5], [0, 1, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("sex,length,age\n", "a header but no rows"),
        (BASE_TABLE + "F,2\n", "line 5: 2 cells, but the header has 3"),
        (BASE_TABLE + "F,about 2,3\n", "line 5: length is 'about 2'"),
        (BASE_TABLE + "F,inf,3\n", "line 5: length is 'inf'"),
        (BASE_TABLE + 'F,"1,200",3\n', "line 5: length is '1,200'.*thousands"),
        ("pay;length;age\n830;0,5;3\n1.200;2;4\n", "line 3: pay is '1.200'.*thousands"),
        ("a.jpg,1,0\nb.jpg,0,1\n", "line 1: expected a header, got the image name 'a.jpg'"),
        (BASE_TABLE + "Total,1.95,31\n", "line 5.*totals"),
        ("x,age\n0.5,30,1\n0.7,40,2\n", "line 1: the header has 2 names, but line 2 has 3 cells"),
        ("animal;x;age\n1;2;30;1\n2;3;40;0\n", "line 1: the header has 3 names"),
        ('"id" "x" "age"\n"1" 2 30 1\n"2" 3 40 0\n', "line 1: the header has 3 names"),
        ("shot,x,age\na.jpg,2,30,1\nb.jpg,3,40,0\n", "line 1: the header has 3 names"),
        ("patient,subject,age\n1,1,3\n1,2,4\n", "'subject' and 'patient' could be the person column.*--person"),
        ("ScanID,x,age\n1,1,3\n1,2,4\n2,2,4\n", "'ScanID' repeat.*--person"),
        ("1,1,0\n0,1,0\n", "two columns are named '1'"),
        ("name,age\n" + "".join(f"n{index},1\n" for index in range(60)), "name is 'n0'.*--drop"),
    ],
    ids=lambda value: value[-20:],
)
def test_sample_table_rejects_invalid_table(read_samples, text, message):
    with pytest.raises(InputError, match=message):
        read_samples(text)


@pytest.mark.parametrize(
    ("lines", "message", "option", "row_count"),
    [
        (replace_lines(line_31='site 0,3.0,20,"north'), "line 31: a quote is not closed", "--skip-lines 31", 99),
        (replace_lines(line_2='"site 0,3.0,20,north'), "line 2: a quote is not closed", "--skip-lines 2", 99),
        (replace_lines(line_9='site,3,20,"a\nb"', line_31='"a,3,20,"b"'), "line 32: a quote", "--skip-lines 32", 99),
        (replace_lines(line_31='a,3,20,"b', line_41='a,3,20,b"'), "line 31: .* up to line 41", "--keep-lines 31", 90),
        (replace_lines(line_31="# 12 Elm,3.0,20,north"), "line 31: this starts with #", "--keep-lines 31-101", 100),
        (replace_lines(line_31="# site 0,3.0,20,north"), "line 31: this starts with #", "--comments", 99),
        ([*SITE_LINES, "Mean,0.5,34,", "Std,0.3,9,"], "line 102: .* statistics", "--skip-lines 102-103", 100),
        ([*SITE_LINES, "Min,0,20,", "Max,1,49,"], "line 102: .* statistics", "--skip-lines 102-103", 100),
        ([*SITE_LINES, "Razem,49.5,3350,"], "line 102: .* totals", "--skip-lines 102", 100),
        ([*SITE_LINES, "Media,0.495,33.50,", "Desvío,0.3,9,"], "line 102: .* statistics", "--skip-lines 102-103", 100),
        ([*SITE_LINES, ",0.5,34,"], "line 102: .* statistics", "--skip-lines 102", 100),
        ([*SITE_LINES, "Source: the county,,,"], "line 102: .* notes", "--skip-lines 102", 100),
        ([*SITE_LINES, "Source: the county"], "line 102: 1 cells", "--skip-lines 102", 100),
        (replace_lines(line_31="Subtotal,4,9,", line_61="Subtotal,9,9,"), "line 31", "--skip-lines 31 61", 98),
        ([*SITE_LINES, "Max,0.5,34,north"], "line 102", "--keep-lines 102", 101),
    ],
)
def test_read_table_error_names_option_that_resolves_it(read_samples, lines, message, option, row_count):
    with pytest.raises(InputError, match=f"{message}.*{option}"):
        read_samples(lines)
    assert len(read_samples(lines, *option.split()).labels) == row_count


def test_read_table_keeps_data_that_resembles_comments_or_summaries(read_samples):
    lines = replace_lines(
        line_5='"# 12 Elm",3,20,a', line_6='#7,3,20,5" nail', line_7="average,3,20,a", line_99="average,3,20,a"
    )
    assert len(read_samples(lines).labels) == 100


def test_read_table_requires_option_for_unquoted_row_names(read_samples):
    text = "sex,length,age\n1,M,0.45,15\n2,F,1.5,7\n3,M,NA,9\n"
    with pytest.raises(InputError, match="--row-names"):
        read_samples(text)
    assert read_samples(text, "--row-names").labels.tolist() == [15, 7, 9]


def test_read_table_memory_is_independent_of_separators_in_quoted_cell(read_samples):
    def measure_peak_bytes(comma_count):
        tracemalloc.start()
        read_samples([f'{SITE_LINES[0]}\n"{"," * comma_count}",1,2,north', *SITE_LINES[1:]])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(2000) < 2 * measure_peak_bytes(1)


def test_sample_table_reports_columns(read_samples, capsys):
    read_samples("Patient,acid,age\n1,1,3\n1,1,4\n2,2,4\n")
    assert "Columns: label 'age', image none, person 'Patient', split none." in capsys.readouterr().out


def test_read_table_reports_skipped_lines(read_samples, capsys):
    lines = ["Sites", "2024", *SITE_LINES[:4], "# checked", SITE_LINES[0], *SITE_LINES[4:]]
    read_samples(lines, "--skip-lines", "10-12")
    assert (
        "97 rows; skipped 2 line(s), titles: 1-2; skipped 1 line(s), comments: 7; "
        "skipped 1 line(s), repeated headers: 8; skipped 3 line(s), as requested: 10-12."
    ) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "value_with_point", "value_with_comma"),
    [
        ("x;age\n1;830\n2;1.200\n", 1.2, 1200),
        ("x\tage\n1\t830\n2\t1.125\n", 1.125, 1125),
        ("x,age\n1,830\n2,1.200\n", 1.2, 1200),
        ('x,age\n1,830\n2,"1,200"\n', 1200, 1.2),
    ],
)
def test_parse_numbers_requires_option_for_ambiguous_mark(read_samples, text, value_with_point, value_with_comma):
    with pytest.raises(InputError, match=r"line 3: age is .*--decimal"):
        read_samples(text)
    assert read_samples(text, "--decimal", "point").labels.tolist() == [830, value_with_point]
    assert read_samples(text, "--decimal", "comma").labels.tolist() == [830, value_with_comma]


def test_parse_numbers_requires_option_for_number_with_both_marks(read_samples):
    with pytest.raises(InputError, match=r"line 2: .*--decimal comma parses it"):
        read_samples("x;age\n1;1.234.567,5\n")
    assert read_samples("x;age\n1;1.234.567,5\n", "--decimal", "comma").labels.tolist() == [1234567.5]


@pytest.mark.parametrize("text", ["x,age\n3,1.125\n", "x;age\n0.5;1.125\n", "x;age\n0,5;1,125\n"])
def test_parse_numbers_detects_decimal_mark(read_samples, text):
    assert read_samples(text).labels.tolist() == [1.125]


def test_read_table_reads_5000_columns(read_samples):
    values = np.arange(3 * 5000).reshape(3, -1)
    header = ",".join(["age", *(f"x{index}" for index in range(4999))])
    assert np.array_equal(read_samples([header, *(",".join(map(str, row)) for row in values)]).inputs, values[:, 1:])


@pytest.mark.parametrize("delimiter", [",", " "])
def test_read_table_reads_numpy_savetxt_output(read_samples, delimiter, tmp_path):
    header = "Shells\n" + delimiter.join(["split", "x", "age"])
    np.savetxt(tmp_path / "table.txt", [[0, np.nan, 3], [2, 1.125, 4]], delimiter=delimiter, header=header)
    samples = read_samples((tmp_path / "table.txt").read_text())
    np.testing.assert_equal([samples.splits, samples.inputs[:, 0]], [[0, 2], [np.nan, 1.125]])


def test_read_features_normalizes_unicode_categories(read_samples):
    assert read_samples("town,age\n\u00e9,3\ne\u0301,4\n").inputs.tolist() == [[1], [1]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_read_table_rejects_utf_16(read_samples, encoding):
    with pytest.raises(InputError, match="UTF-8"):
        read_samples(BASE_TABLE, encoding=encoding)


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / name for name in ("a/1.jpg", "b/1.jpg", "b/2.JPG", "b/J. Doe.png")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    return list(map(str, paths))


def test_sample_table_resolves_images_by_path_or_unique_name(read_samples, image_paths):
    assert read_samples("file,age\na\\1.jpg,3\n2.jpg,4\n").inputs.paths == [image_paths[0], image_paths[2]]
    for name, message in (("1.jpg", "both .* match"), ("3.jpg", "no image")):
        with pytest.raises(InputError, match=f"line 2: file is '{name}'; .*{message}.*--images"):
            read_samples(f"file,age\n{name},3\n")


def test_sample_table_resolves_images_without_suffix(read_samples, image_paths, tmp_path):
    assert read_samples("image_id,age\nb/1,3\n2,4\nJ. Doe,5\n").inputs.paths == image_paths[1:]
    assert read_samples("id_code,age\n1,30\n2,40\n", "--images", tmp_path / "b").inputs.paths == image_paths[1:3]
    with pytest.raises(InputError, match=r"id_code and age both contain image names; .* --image-column"):
        read_samples("id_code,age\n1,2\n2,1\n", "--images", tmp_path / "b")
    arguments = ["--images", tmp_path / "b", "--image-column", "id_code"]
    assert read_samples("id_code,age\n1,2\n2,1\n", *arguments).inputs.paths == image_paths[1:3]


@pytest.mark.parametrize(
    ("column", "cell_format", "arguments"),
    [
        ("Identity", "{}", []),
        ("patient id", "p{}", []),
        ("Patient-ID", "{}", []),
        ("subject.no", "{}", []),
        ("ID", "{}", []),
        ("name", "p{}", []),
        ("who", "p{}", ["--person", "who"]),
        ("file", "nm000000{}_rm{}_1950-1-1_1980.jpg", []),
        ("file", "{1}_Ann{0}_30_f.jpg", []),
        ("file", "00{}A{:02}.JPG", []),
        ("file", "30_A{}_Lee_{:04}.jpg", []),
    ],
)
def test_sample_table_splits_by_person(read_samples, tmp_path, column, cell_format, arguments):
    names = [cell_format.format(index % 10, index) for index in range(60)]
    for name in names:
        (tmp_path / name).touch()
    lines = [f"{column},x,age", *(f"{name},1,30" for name in names)]
    samples = read_samples(lines, *arguments)
    for seed in range(3):
        train_indices, test_indices = samples.split_indices(seed)
        assert (len(train_indices), len(test_indices)) == (48, 12)
        assert not set(train_indices % 10) & set(test_indices % 10)
    assert column == "file" or samples.inputs.shape == (60, 1)  # The person ID is not a feature.
    assert read_samples(lines, "--person", "none").person_ids is None


def test_sample_table_reports_person_overlap_in_predefined_split(read_samples):
    samples = read_samples("person,x,age,split\n1,1,3,train\n2,1,3,train\n2,1,3,test\n3,1,3,test\n")
    assert "50% of the test rows are of people in the training set" in samples.describe_split()
