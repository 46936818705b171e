"""The report in headless Chromium, and the commands on PostgreSQL."""

import pytest
from playwright.sync_api import expect, sync_playwright

import anabranch as ab
from tests.benchmarks.large_log import branch_id, write_log
from tests.cli.histories import overtake, run, run_json, setting, write_shop
from tests.services.postgres import PostgresServer
from tests.services.programs import program

FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
MARKUP = "</script><!--<img src=x onerror=alert(1)>$data&lt;'"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a log's report. The test fails if the page errs, alerts or asks for anything else."""
    path, trouble = tmp_path / "report.html", []
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    for event in "pageerror", "console", "dialog":
        page.on(event, lambda happening: trouble.append(happening))
    page.on("request", lambda it: it.url == path.as_uri() or trouble.append(it.url))

    def open_(log, *options):
        run("report", log, "-o", path, *options)
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert not trouble


def test_a_click_leads_from_the_stale_attempt_to_its_rival(open_report, tmp_path, signals):
    page = open_report(write_shop(tmp_path / "shop.db", signals))
    title = page.locator("#detail h2")
    page.locator("#timeline .row", has_text="tidy").locator("text").click()
    expect(title).to_have_text("tidy")
    page.click("#timeline .attempt.stale")
    expect(page.locator("#detail .chosen")).to_contain_text("stock/a was 40 and is now 35")
    expect(page.locator("#timeline .blame")).to_have_count(1)
    page.click("#detail .rival")
    expect(title).to_have_text("rival")
    expect(page.locator("#detail td")).to_have_text(["stock/a", "40", "35"])
    page.go_back()
    expect(title).to_have_text("slow")
    expect(page.locator("#timeline .revision")).to_have_count(3)
    expect(page.locator("#costs td")).to_have_text(["usd", "0.25", "0", "0.25"])
    expect(page.locator("#advice")).to_contain_text("b.at_least")
    colours = "bars => new Set(bars.map(bar => getComputedStyle(bar).fill)).size"
    assert page.locator(".attempt.stale, .attempt.committed").evaluate_all(colours) == 2


def test_a_hot_key_lists_its_losers_and_a_rival_outside_the_list_is_reached(
    open_report, tmp_path, signals
):
    page = open_report(write_shop(tmp_path / "shop.db", signals))
    page.click("#hot-keys button")
    expect(page.locator("#timeline .row")).to_have_count(1)
    page.click("#detail .rival")
    expect(page.locator("#timeline .row:has(.chosen)")).to_contain_text("rival")


def test_markup_stays_text(open_report, tmp_path, signals):
    log, key, ids = tmp_path / "<b>.db", f"k{MARKUP}", (f"s{MARKUP}", f"r{MARKUP}")

    def extend(b):
        ab.step(lambda: ab.charge(**{MARKUP: 1}))()
        b[key] = [*b.get(key, []), "\ud800\u202e"]

    def fail(b):
        raise ValueError(MARKUP)

    with ab.open(log, address="inline") as rt:
        overtake(rt, signals, extend, setting(key, [MARKUP]), ids, name=MARKUP, tag=MARKUP)
        rt.submit(ab.task(fail).options(id="failing")).outcome()
    page = open_report(log)
    for panel in "#timeline", "#detail", "#advice", "#hot-keys", "#costs":
        expect(page.locator(panel)).to_contain_text(MARKUP)
    expect(page.locator("#detail")).to_contain_text("\\ud800\\u202e")
    page.click("#detail .rival")
    expect(page.locator("#detail h2")).to_have_text(ids[1])
    expect(page.locator("#detail td").last).to_have_text(f'["{MARKUP}"]')
    page.click("#timeline .attempt.failed")
    expect(page.locator("#detail code")).to_have_text(f"ValueError: {MARKUP}")
    assert (page.locator("img, b").count(), page.locator("script").count()) == (0, 2)


def test_an_empty_log_makes_a_whole_page(open_report, tmp_path):
    ab.open(tmp_path / "empty.db", address="inline").close()
    page = open_report(tmp_path / "empty.db")
    expect(page.locator("#range")).to_have_text("No branches")
    page.click("#overview")


def test_a_rival_that_was_left_out_is_still_named(open_report, tmp_path, signals):
    page = open_report(write_shop(tmp_path / "shop.db", signals), "--last", 2)
    expect(page.locator("#source")).to_contain_text("leaves out the first 1")
    expect(page.locator("#detail")).to_contain_text("changed by rival in revision 1")
    expect(page.locator("#detail .rival")).to_have_count(0)


def test_any_of_100_000_branches_is_within_reach(open_report, tmp_path):
    write_log(tmp_path / "large.db", 100_000, batch_sizes=[500])
    page = open_report(tmp_path / "large.db")
    position = page.locator("#range")
    page.click("#later")
    expect(position).to_have_text("21\u201340 of 100,000")
    page.click("#overview")
    expect(position).to_contain_text("49,")
    page.select_option("#verdict", "stale")
    expect(position).to_contain_text("of 10,000")
    page.fill("#search", branch_id(99_990))
    page.click("#timeline .attempt.stale")
    expect(page.locator("#detail h2")).to_have_text(branch_id(99_990))
    page.click("#detail .rival")
    expect(page.locator("#timeline .row:has(.chosen)")).to_contain_text(branch_id(99_989))
    assert page.locator("*").count() < 2000


def test_every_command_works_on_postgresql_and_hides_the_password(tmp_path, signals):
    with PostgresServer() as server:
        url, report = write_shop(server.new_database(), signals), tmp_path / "report.html"
        with ab.open(url, address="inline"):
            printed = [run("compact", url, code=1).output]
            for name, *rest in (
                ["log"], ["show"], ["diff", 0, 3], ["explain", "slow"], ["stats"], ["effects"],
                ["verify"], ["report", "-o", report],
            ):  # fmt: skip
                printed.append(run(name, url, *rest).output)
        printed += run("revert", url, 2).output, run("compact", url, "--keep", 1).output
        assert run_json("show", url) == {"stock/a": 35}
        empty = server.new_database()
        for name in "compact", "log":
            printed.append(run(name, empty, code=1).output)
            assert "there is no log" in printed[-1]
        printed.append(run("log", url.replace("@", "wrong@"), code=1).output)
    assert server.password not in "".join(printed) + report.read_text()
