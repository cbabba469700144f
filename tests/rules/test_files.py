from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastloss.rules import AtLeastOne, AtMost, AtMostOne, ExactlyOne, Excludes, Implies, Requires, Rules
from tests.disks import limit_file_size
from tests.rules import reference

VERSION_1_PATH = Path(__file__).parent / "version1.toml"
HEADER = 'version = 1\nattributes = ["a", "b"]\n'


def test_load_version_1():
    rules = Rules.load(VERSION_1_PATH)
    assert rules.names == ("shaven", "goatee", "short", "long")
    assert rules.rules == (
        Excludes("shaven", ["goatee", "short", "long"]),
        Requires("goatee", ["short", "long"]),
        Excludes("~short", ["goatee"]),
        AtMostOne(["short", "long"]),
        AtLeastOne(["short", "long"], unless="shaven"),
        AtLeastOne(["~shaven", "~goatee"]),
    )
    assert rules.rules[1].support == 120


@given(reference.rule_sets())
def test_save_load_preserves_rules(tmp_path, rule_set):
    rules = Rules(*rule_set)
    rules.save(tmp_path / "rules.toml")
    assert Rules.load(tmp_path / "rules.toml") == rules


@given(st.lists(st.text(min_size=1).filter(lambda name: name[0] != "~"), max_size=4, unique=True))
def test_save_load_preserves_names_and_support(tmp_path, names):
    names = list(dict.fromkeys([*names, 'a "b" \\ #\n\x7f😀']))
    rules = Rules(names, [AtMostOne(names, support=7)])
    rules.save(tmp_path / "rules.toml")
    loaded = Rules.load(tmp_path / "rules.toml")
    assert (loaded, loaded.rules[0].support) == (rules, 7)


def test_load_bom_crlf_and_array_of_tables(tmp_path):
    path = tmp_path / "rules.toml"
    path.write_text(VERSION_1_PATH.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Rules.load(path) == Rules.load(VERSION_1_PATH)
    path.write_text(HEADER + '[[rules]]\nif = "a"\nexcludes = ["b"]\n')
    assert Rules.load(path).rules == (Excludes("a", ["b"]),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected the keys version, attributes and rules"),
        ('{"version": 1}', "TOML.*line 1"),
        (HEADER + "rules = " + "[" * 5000, "TOML"),
        ("version = 3\nshapes = []", "version is 3.*upgrade"),
        ('version = "1"\nattributes = 2\nrules = []', "version must be 1"),
        (HEADER + "rule = []", "got .*'rule'"),
        (HEADER + "rules = 3", "rules must be a list"),
        ("version = 1\nattributes = 10000000000\nrules = []", "1 to 1,048,576 attributes"),
        ("version = 1\nattributes = [1, 2]\nrules = []", "names must be strings"),
        (HEADER + 'rules = [{ if = "a", exclude = ["b"] }]', "rule 1 is .*'exclude'.*keys must be"),
        (HEADER + 'rules = [{ requires = ["b"] }]', "rule 1 is"),
        (HEADER + 'rules = [{ at_most_one = ["a", "b"], unless = "a" }]', "rule 1 is"),
        (HEADER + "rules = [{ at_most_one = { a = 1 } }]", "rule 1 is"),
        (HEADER + 'rules = [{ if = ["a"], requires = ["b"] }]', "rule 1.*a name or a column index"),
        (HEADER + 'rules = [{ at_most_one = ["a"], support = "many" }]', "support must be a non-negative integer"),
        (HEADER + 'rules = [{ at_most_one = ["a", "c"] }]', "unknown attribute 'c'"),
        (HEADER + 'rules = [{ at_least_one = ["a"] }, { at_least_one = ["~a"] }]', "contradict"),
        (HEADER + 'rules = [{ at_most = "two", of = ["a", "b"] }]', "k must be an integer"),
        (HEADER + 'rules = [{ if_all = ["a"], excludes = ["b"] }]', "rule 1 is"),
    ],
    ids=lambda value: value[-30:],
)
def test_load_malformed_file_raises(tmp_path, text, message):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(ValueError, match=f"rules.toml: .*{message}"):
        Rules.load(tmp_path / "rules.toml")


def test_load_utf16_raises(tmp_path):
    (tmp_path / "rules.toml").write_text(VERSION_1_PATH.read_text(), encoding="utf-16")
    with pytest.raises(ValueError, match="UTF-8"):
        Rules.load(tmp_path / "rules.toml")


def test_load_version_2():
    rules = Rules.load(VERSION_1_PATH.with_name("version2.toml"))
    assert rules.rules == (ExactlyOne(["a", "b"]), AtMost(2, ["a", "c", "d"]), Implies(["a", "~c"], ["d"]))


@pytest.mark.parametrize("file_name", ["version1.toml", "version2.toml"])
def test_save_writes_version_2(tmp_path, file_name):
    rules = Rules.load(VERSION_1_PATH.with_name(file_name))
    rules.save(tmp_path / "rules.toml")
    assert (tmp_path / "rules.toml").read_text().startswith("version = 2\n")
    assert Rules.load(tmp_path / "rules.toml") == rules


def test_save_load_large_file(tmp_path):
    rules = Rules.from_hierarchy([k // 8 - 1 for k in range(1000)], [f"{k:01200}" for k in range(1000)])
    rules.save(tmp_path / "rules.toml")
    assert (tmp_path / "rules.toml").stat().st_size > 5e6
    assert Rules.load(tmp_path / "rules.toml") == rules


def test_save_on_full_disk_preserves_existing_file(tmp_path):
    Rules.celeba().save(tmp_path / "rules.toml")
    with pytest.raises(OSError, match=r"rules\.toml"), limit_file_size(200):
        Rules.fh37k().save(tmp_path / "rules.toml")
    assert Rules.load(tmp_path / "rules.toml") == Rules.celeba()
