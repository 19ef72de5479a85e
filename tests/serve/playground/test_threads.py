"""Moving between threads."""

import pytest
from playwright.sync_api import expect

from enfold.serve import Limits, create_app
from enfold_middleware import Profiler

from .browsing import (
    Gate,
    box,
    button,
    click_twice,
    idle,
    new_thread,
    open_thread,
    press,
    say,
    stored,
    talker,
)


def test_a_reply_goes_on_through_a_change_of_thread_and_a_reload(visit):
    page = visit(talker(gate := Gate()))
    say(page, "other")
    expect(page.locator(".ai")).to_have_text("You said other")
    new_thread(page)
    say(page, "slow")
    expect(page.locator(".ai")).to_have_text("You said")
    open_thread(page, "other")
    expect(page.locator(".ai")).to_have_text("You said other")
    open_thread(page, "slow")
    page.reload()
    expect(page.locator(".human, .ai")).to_have_text(["slow", "You said"])
    expect(button(page, "Stop")).to_be_visible()
    gate.set()
    idle(page)
    expect(page.locator(".human, .ai")).to_have_text(["slow", "You said slow"])


@pytest.mark.slow
def test_many_running_threads_leave_the_page_working(visit):
    page = visit(talker(gate := Gate()))
    for _ in range(7):
        say(page, "slow")
        expect(page.locator(".ai")).to_have_text("You said")
        new_thread(page)
    expect(page.locator(".open b")).to_have_text(["· running"] * 7)
    gate.set()
    expect(page.locator(".open b")).to_have_text([""] * 7)
    page.locator(".open").last.click()
    expect(page.locator(".human, .ai")).to_have_text(["slow", "You said slow"])


@pytest.mark.slow
def test_each_thread_keeps_its_waterfall_and_its_draft(visit):
    page = visit(talker(gate := Gate(), middleware=[Profiler()]))
    say(page, "quick")
    expect(page.locator(".waterfall")).to_be_visible()
    quick = page.locator("#run").inner_text()
    box(page).fill("draft one")
    new_thread(page)
    expect(page.locator(".waterfall")).to_have_count(0)
    expect(box(page)).to_have_value("")
    say(page, "slow")
    expect(page.locator(".ai")).to_have_text("You said")
    box(page).fill("draft two")
    open_thread(page, "quick")
    gate.set()
    expect(page.locator(".open b")).to_have_text(["", ""])
    assert page.locator("#run").inner_text() == quick
    expect(box(page)).to_have_value("draft one")
    open_thread(page, "slow")
    expect(page.locator(".waterfall")).to_be_visible()
    assert page.locator("#run").inner_text() != quick
    page.reload()
    expect(box(page)).to_have_value("draft two")


@pytest.mark.slow
@pytest.mark.parametrize("allow", [["list_threads"], []])
def test_a_paused_thread_is_found_behind_many_newer_ones(visit, agent, allow):
    page = visit(agent, allow=allow)
    say(page, "pay")
    expect(page.locator(".question")).to_be_visible()
    for number in range(35):
        page.client.post(f"/threads/t{number}/messages", json={"input": f"note {number}"})
        if not allow:  # Without a list, the browser knows the threads that it has opened.
            page.evaluate(f"location.hash = 't{number}'")
            expect(page.locator(".human")).to_have_text(f"note {number}")
    page.goto(page.url.partition("#")[0])
    expect(page.locator("#paused .open span")).to_have_text("pay")
    if allow:
        expect(page.locator("#threads .open")).to_have_count(30)
        press(page, "Show more")
    expect(page.locator("#threads .open span")).to_have_text(
        [f"note {number}" for number in reversed(range(35))]
    )
    open_thread(page, "pay")
    press(page, "Approve")
    expect(page.locator("#waiting")).to_be_hidden()


@pytest.mark.slow
def test_double_clicks_on_send_and_on_a_thread(visit):
    page = visit(talker(gate := Gate()))
    box(page).fill("slow")
    click_twice(page, button(page, "Send"))
    expect(page.locator(".ai")).to_have_text("You said")
    gate.set()
    expect(page.locator(".ai")).to_have_text("You said slow")
    idle(page)
    assert stored(page) == ["slow", "You said slow"]
    new_thread(page)
    page.reload()
    page.locator(".open").dblclick()
    idle(page)
    expect(page.locator(".human, .ai")).to_have_text(["slow", "You said slow"])


@pytest.mark.slow
def test_the_address_and_the_back_button_choose_the_thread(visit):
    page = visit(talker())
    for name in "one", "zwölf 12":
        page.client.post(f"/threads/{name}/messages", json={"input": name})
        page.evaluate("name => location.hash = name", name)
        expect(page.locator(".human")).to_have_text(name)
    for missing in "nothing", "%", "..", "one/mail", "x" * 200:
        page.evaluate("name => location.hash = name", missing)
        expect(page.locator("#log")).to_contain_text("not found")
        expect(page.locator(".human")).to_have_count(0)
        page.go_back()
        expect(page.locator(".human")).to_have_text("zwölf 12")
    page.go_back()
    expect(page.locator(".human")).to_have_text("one")


@pytest.mark.slow
def test_stopping_going_on_and_deleting_behind_a_token(visit):
    limits = Limits(max_body_bytes=199)
    app = create_app(talker(gate := Gate()), token="k", allow=["list_threads"], limits=limits)
    page = visit(app, "")
    for hint, token in ("kept until", "wrong"), ("refused", "k"):
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
    say(page, "slow")
    expect(page.locator(".ai")).to_have_text("You said")
    page.keyboard.press("Escape")
    expect(page.locator(".notice")).to_contain_text("Stopped.")
    gate.set()
    press(page, "Continue")
    expect(page.locator(".ai")).to_have_text("You said slow")
    new_thread(page)
    say(page, "x" * 199)
    expect(page.locator(".notice")).to_contain_text("over the limit")
    expect(box(page)).to_have_value("x" * 199)
    say(page, "second")
    expect(page.locator(".open span")).to_have_text(["second", "slow"])
    page.reload()
    open_thread(page, "slow")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete slow")
    expect(page.locator(".open span")).to_have_text(["second"])
    expect(page.locator("#welcome")).to_be_visible()
