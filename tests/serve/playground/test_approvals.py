"""Questions, and the decisions on them."""

import pytest
from playwright.sync_api import expect

from enfold import Agent, Run, ToolCall, tool
from enfold.testing import ScriptedModel

from .browsing import MARKUP, Gate, box, button, idle, poster, press, say


def test_an_approval_by_keyboard_with_markup_everywhere(visit):
    page = visit(poster({"text": MARKUP}))
    say(page, MARKUP)
    expect(page.locator(".question button")).to_have_text(["Approve", "Reject"])
    page.reload()
    expect(button(page, "Approve")).to_be_enabled()
    for key in ["Shift+Tab"] * 3 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".result pre")).to_have_text(f"Posted {MARKUP} to 0")
    expect(page.locator(".ai p")).to_have_text(f"Outcome: Posted {MARKUP} to 0")
    expect(page.locator(".figures")).to_contain_text("120")
    for step in "HumanInTheLoop", "post", "test:function":
        expect(page.locator(".waterfall")).to_contain_text(step)
    expect(box(page)).to_be_focused()
    expect(page.locator(".open span")).to_have_text(MARKUP)
    assert page.evaluate("window.ran") is None
    assert page.locator("body script, main img, main b").count() == 0


def test_a_double_click_approves_one_call(visit):
    posted = []
    page = visit(poster({"text": "a"}, {"text": "b"}, {"text": "c"}, posted=posted))
    page.set_viewport_size({"width": 1300, "height": 600})
    say(page, "go")
    expect(page.locator(".question")).to_have_count(3)
    last = button(page, "Approve").last
    expect(last).to_be_enabled()
    # The page's clock is held, so the clicks are 200 ms apart however busy the machine is.
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    last.click()
    expect(page.locator(".question")).to_have_count(2)
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")
    page.clock.run_for(200)
    last.click(force=True)  # The neighbour's button has taken the place of the first.
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")
    page.clock.resume()
    expect(last).to_be_enabled()
    assert posted == ["c"]


@pytest.mark.slow
def test_a_card_shows_the_decision_and_the_arguments_that_ran(visit):
    big = 2**63 + 1
    calls = {"text": "a\u202e", "account": big}, {"text": "x" * 300}, {"text": "c"}
    page = visit(poster(*calls), allow=["edits"], identity=lambda: "ada")
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "go")
    expect(page.locator(".question").first).to_contain_text("a\\u202e")
    press(page, "Edit")
    field = page.get_by_label("Arguments, as JSON")
    proposed = field.input_value()
    for bad, complaint in ("{", "not JSON"), ('{"text": 1}', "str"):
        field.fill(bad)
        press(page, "Run with these")
        expect(page.locator(".question").first).to_contain_text(complaint)
    field.fill(proposed.replace("a\\u202e", "b"))
    press(page, "Run with these")
    expect(page.locator(".question")).to_have_count(2)
    assert page.evaluate("[document.body, scroller].every(e => e.scrollWidth <= 360)")
    press(page, "Reject")
    page.get_by_label("Reason").fill("Too long")
    press(page, "Reject the call")
    expect(page.locator(".question")).to_have_count(1)
    press(page, "Respond")
    page.get_by_label("What the tool should answer").fill("By hand")
    press(page, "Send as the result")
    idle(page)
    press(page, "Run")
    expect(page.locator(".waterfall")).to_be_visible()
    press(page, "Chat")
    for _ in range(2):
        expect(page.locator(".badge")).to_have_text(["edited · done", "rejected", "responded"])
        expect(page.locator(".decision")).to_have_text(
            ["Edited by ada", "Rejected by ada: Too long", "Responded by ada: By hand"]
        )
        expect(page.locator(".arguments pre").first).to_have_text(
            f'{{ "text": "b", "account": {big} }}'
        )
        expect(page.locator(".result").first).to_contain_text(f"Posted b to {big}")
        page.reload()


@pytest.mark.slow
def test_calls_that_share_an_id_keep_their_own_decisions(visit):
    page = visit(poster({"text": "a"}))
    say(page, "one")
    press(page, "Approve")
    say(page, "two")
    expect(page.locator(".badge")).to_have_text(["approved · done", "needs approval"])
    press(page, "Reject")
    press(page, "Reject the call")
    idle(page)
    page.reload()
    expect(page.locator(".badge")).to_have_text(["approved · done", "rejected"])


@pytest.mark.slow
def test_a_second_tab_shows_what_the_first_has_answered(visit):
    posted = []
    first = visit(poster({"text": "a"}, posted=posted))
    say(first, "go")
    expect(first.locator(".question")).to_be_visible()
    idle_tab, late_tab = first.context.new_page(), first.context.new_page()
    for tab in idle_tab, late_tab:
        tab.goto(first.url)
        expect(tab.locator(".badge")).to_have_text("needs approval")
    press(late_tab, "Reject")
    late_tab.route("**/threads/*", lambda route: route.abort())  # so that it misses the answer
    press(first, "Approve")
    expect(idle_tab.locator(".badge")).to_have_text("approved · done")
    press(late_tab, "Reject the call")
    expect(late_tab.locator(".notice.problem")).to_contain_text("has another answer")
    expect(late_tab.locator(".decision")).to_have_count(0)
    late_tab.unroute_all()
    expect(late_tab.locator(".badge")).to_have_text("approved · done")
    expect(late_tab.locator(".question")).to_have_count(0)
    expect(late_tab.locator(".notice")).to_contain_text("has another answer")
    assert posted == ["a"]


@pytest.mark.slow
def test_an_arriving_approval_leaves_the_focus_in_the_box(visit):
    page = visit(poster({"text": "a"}, gate=(gate := Gate())))
    say(page, "go")
    page.keyboard.type("and ")
    gate.set()
    expect(button(page, "Approve")).to_be_enabled()
    page.keyboard.type("then")
    expect(box(page)).to_have_value("and then")


@pytest.mark.slow
def test_a_tools_own_question(visit):
    @tool
    async def ask(run: Run) -> str:
        """Ask."""
        return f"{run.interrupt('Name?')} {run.interrupt('Sure?', answer_type=bool)}"

    page = visit(Agent(ScriptedModel([ToolCall("1", "ask"), "ok"]), tools=[ask]))
    say(page, "go")
    page.get_by_label("Your answer").fill("Ada")
    press(page, "Answer")
    press(page, "Yes")
    expect(page.locator(".result pre")).to_have_text("Ada True")
    expect(page.locator(".decision")).to_have_text(
        ["Name? — Answered: Ada", "Sure? — Answered: true"]
    )


@pytest.mark.slow
def test_a_subagents_work_and_approval_are_inside_its_card(visit):
    helper = poster({"text": "a"}).as_tool(name="helper", description="Posts.")
    model = ScriptedModel([ToolCall("0", "helper", {"task": "Post it"}), "All done."])
    page = visit(Agent(model, tools=[helper]))
    say(page, "go")
    expect(page.locator(".tool .work .badge")).to_have_text("needs approval")
    press(page, "Approve")
    idle(page)
    expect(page.locator(".badge")).to_have_text(["done", "approved · done"])
    expect(page.locator(".tool .work .ai")).to_have_text("Outcome: Posted a to 0")
    page.reload()
    expect(page.locator(".decision")).to_have_text("post — Approved")
    expect(page.locator(".badge")).to_have_text("done")
