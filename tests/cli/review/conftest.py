import pytest

from tests.cli.review.audits import audit_table


@pytest.fixture
def audit_directory(tmp_path):
    return audit_table(tmp_path)
