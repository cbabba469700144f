"""Tests of report.html in Chromium, opened from disk."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

import fastloss
from fastloss.cli.readers.formats import read_dataset
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.review.html_report import MAX_SUSPECTS
from fastloss.cli.review.output import write_audit
from tests.cli.dataset_files import generate_images, write_image_directory
from tests.cli.review.audits import (
    GIVEN_LABELS,
    MARKUP,
    NAMES,
    OUTLIER_ROW,
    TRUE_LABELS,
    TWIN_ROWS,
    apply_decisions,
    audit_table,
    read_rows,
)

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
CHROMIUM_PATH = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_report(browser):
    """Opens reports in one offline context. The test fails on a script error, an alert or a request for a resource."""
    context, problems = browser.new_context(offline=True), []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda message: problems.append(message.text))
    context.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    context.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_page(directory, init_script=""):
        page = context.new_page()
        page.add_init_script(init_script)
        page.goto((directory / "report.html").as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


def press_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def export_decisions(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Export decisions").click()
    download.value.save_as(path)
    return path


def read_suspect_rows(directory):
    return [int(row["index"]) for row in read_rows(directory / "suspects.csv")]


def test_page_keyboard_decisions_reach_apply(open_report, audit_directory, tmp_path):
    page, rows = open_report(audit_directory), read_suspect_rows(audit_directory)
    press_keys(page, "a r d l b o Enter")
    press_keys(page, "l e v e Enter")  # Enter alone does not create a class.
    expect(page.get_by_role("dialog")).to_be_visible()
    press_keys(page, "ArrowDown Enter 2 a")
    expect(page.locator("#progress-text")).to_have_text("6 of 7 decided")
    accepted_label = None if rows[0] == OUTLIER_ROW else TRUE_LABELS[rows[0]]
    expected = {rows[0]: accepted_label, rows[2]: None, rows[3]: "bob", rows[4]: "eve"} | dict.fromkeys(
        TWIN_ROWS, "ann"
    )
    assert apply_decisions(audit_directory, export_decisions(page, tmp_path / "decisions.json")) == expected


def test_page_mouse_decisions_reach_apply(open_report, audit_directory, tmp_path):
    page = open_report(audit_directory)
    for row, name in {0: "Accept", 20: "Drop", 40: "Reject", 80: "Drop", 60: "Relabel"}.items():
        page.locator(f"#sample-{row}").get_by_role("button", name=name).click()
    page.get_by_role("combobox", name="Class name").fill("script")
    page.get_by_role("option", name=MARKUP).click()
    page.locator("#sample-80").get_by_role("button", name="Clear").click()
    page.get_by_role("button", name="Duplicates").click()
    page.get_by_role("button", name="Use the other name").click()
    expected = {0: "007", 20: None, 60: MARKUP} | dict.fromkeys(range(168, 180), "anne")
    assert apply_decisions(audit_directory, export_decisions(page, tmp_path / "decisions.json")) == expected


def test_page_keeps_decisions_and_undo_over_reload_and_across_tabs(open_report, audit_directory):
    page, other_tab, rows = (
        open_report(audit_directory),
        open_report(audit_directory),
        read_suspect_rows(audit_directory),
    )
    press_keys(page, "a r k d")
    expect(other_tab.locator(f"#sample-{rows[1]}")).to_have_attribute("data-action", "drop")
    page.reload()
    expect(page.locator(f"#sample-{rows[2]}")).to_have_attribute("aria-current", "true")
    page.get_by_role("button", name="Accept 4 remaining").click()
    press_keys(page, "u Control+z")
    expect(page.locator("#progress-text")).to_have_text("2 of 7 decided")
    expect(page.locator(f"#sample-{rows[1]}")).to_have_attribute("data-action", "reject")


def test_page_without_storage_warns_and_imports_decisions(open_report, audit_directory, tmp_path):
    page = open_report(audit_directory, "Storage.prototype.setItem = () => { throw new DOMException('', 'Full'); }")
    press_keys(page, "a d")
    expect(page.get_by_role("alert")).to_contain_text("cannot save your progress")
    path = export_decisions(page, tmp_path / "decisions.json")
    (tmp_path / "other.json").write_text(path.read_text().replace("audit-", "audit-0"))
    page = open_report(audit_directory)
    page.set_input_files("#import-file", tmp_path / "other.json")
    expect(page.get_by_role("alert")).to_contain_text("it belongs to audit")
    expect(page.locator("#progress-text")).to_have_text("0 of 7 decided")
    page.set_input_files("#import-file", path)
    expect(page.locator("#progress-text")).to_have_text("2 of 7 decided")


def test_page_shows_names_and_columns_as_text(open_report, audit_directory):
    page = open_report(audit_directory)
    suspect, given, suggested = page.locator("#sample-40 tbody").all()
    assert suspect.locator("td").all_inner_texts() == ["40", "0040", "<b>40"]
    for group, name in ((given, MARKUP), (suggested, "=1+1")):
        assert group.locator("th .name").inner_text() == name
        rows = list(map(int, group.locator("td:first-of-type").all_inner_texts()))
        assert [(TRUE_LABELS[row], GIVEN_LABELS[row]) for row in rows] == [(name, name)] * 3
    press_keys(page, "3")
    assert sorted(page.locator("tbody th").all_inner_texts()) == sorted([*NAMES, "anne"])
    expect(page.locator("img, b")).to_have_count(0)
    page.get_by_role("button", name="007").click()
    assert set(page.locator("article").evaluate_all("cards => cards.map((card) => card.id)")) == {
        "sample-0",
        "sample-20",
    }


def test_page_warns_about_uninformative_embeddings(open_report, tmp_path):
    with pytest.warns(UserWarning, match="too weak"):
        directory = audit_table(tmp_path, np.random.default_rng(0).permutation(GIVEN_LABELS).tolist())
    page = open_report(directory)
    press_keys(page, "a j n u 2 a")
    expect(page.locator("#summary-notice")).to_contain_text("too weak to judge the labels")
    expect(page.locator("#summary")).to_contain_text("unknown")


def write_report(data_path, embeddings, suspect_indices):
    """Write the audit of `data_path` with the given suspects, each suggested for the next class."""
    dataset, indices = read_dataset(data_path, DataOptions()), torch.tensor(suspect_indices)
    labels = torch.from_numpy(dataset.labels)[indices]
    suspects = fastloss.Suspects(indices, labels, (labels + 1) % len(dataset.class_names), torch.ones(len(indices)))
    report = dataclasses.replace(fastloss.audit(embeddings, dataset.labels), suspects=suspects)
    write_audit(data_path.parent / "audit", dataset, data_path, DataOptions(), report)
    return data_path.parent / "audit"


def test_page_never_shows_suspect_as_typical_image(open_report, tmp_path):
    images, labels = generate_images(8, 6)
    paths = write_image_directory(tmp_path / "faces", images, labels)
    paths[1].write_bytes(b"not an image")
    page = open_report(write_report(tmp_path / "faces", images.reshape(48, -1) - 128.0, [0, 1, 2, 3, *range(6, 12)]))
    suspect, given, suggested = page.locator("#sample-0 .comparison > div").all()
    assert sorted(given.locator("figcaption").all_inner_texts()) == ["004.png", "005.png"]
    expect(suggested).to_contain_text("No typical sample to show")
    expect(suspect.get_by_alt_text(str(paths[0]))).to_have_js_property("naturalWidth", 8)
    expect(page.locator("#sample-1").get_by_alt_text("Unreadable image")).to_have_count(1)


def test_page_states_limit_and_paginates(open_report, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(MAX_SUSPECTS + 100) % 10
    embeddings = rng.normal(size=(10, 16))[labels] + 0.1 * rng.normal(size=(len(labels), 16))
    np.savez(tmp_path / "set.npz", embeddings=embeddings, labels=labels)
    directory = write_report(tmp_path / "set.npz", embeddings, range(MAX_SUSPECTS + 1))
    page = open_report(directory)
    expect(page.locator("#summary-notice")).to_contain_text("10,000 of the 10,001 suspects")
    press_keys(page, "ArrowRight k a")
    expect(page.locator("#page-range")).to_have_text("26\N{EN DASH}50 of 10,000")
    expect(page.locator("article")).to_have_count(25)
    expect(page.locator("#sample-25")).to_be_in_viewport(ratio=1)
    assert len(read_rows(directory / "suspects.csv")) == MAX_SUSPECTS + 1
