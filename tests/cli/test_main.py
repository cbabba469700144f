"""Tests of the `fastloss` command's dispatch."""

import argparse
import importlib
import re
import shlex
import subprocess
import sys

import pytest

from fastloss.cli import COMMANDS, main

# Runs the help of each command in an interpreter that cannot import the extra.
WITHOUT_EXTRA = """
import sys
from fastloss.cli import COMMANDS, errors, main
sys.modules.update(dict.fromkeys(errors.EXTRA_PACKAGES))
for arguments in ([], *([name] for name in COMMANDS)):
    try:
        main([*arguments, "--help"])
    except SystemExit as error:
        print(*arguments, error.code, file=sys.stderr)
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_main_prints_help_of_command(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"fastloss {name} [-h]" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["fit"], ["--epochs", "1"]])
def test_main_rejects_missing_or_unknown_command(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "COMMAND" in capsys.readouterr().err


def test_main_without_extra_names_it(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_EXTRA]
    lines = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath).stderr.splitlines()
    assert [line for line in lines if not line.endswith('pip install "fastloss[cli]"')] == ["0", "check 0"]


def test_documented_commands_parse(pytestconfig):
    pages = [pytestconfig.rootpath / "README.md", *(pytestconfig.rootpath / "docs").glob("*.md")]
    blocks = re.findall(r"```sh\n(.*?)```", "".join(page.read_text() for page in pages), re.DOTALL)
    commands = re.findall(rf"\bfastloss ({'|'.join(COMMANDS)})\b([^#&\n]*)", "".join(blocks).replace("\\\n", " "))
    assert {name for name, _ in commands} >= {"train", "evaluate", "audit", "apply"}
    for name, arguments in commands:
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"fastloss.cli.{name}").add_arguments(parser)
        parser.parse_args(shlex.split(arguments))
