"""What the terminal shows of streamed arguments, subagents and files."""

import io

from enfold import (
    AssistantMessage,
    File,
    Reply,
    SubagentEvent,
    ToolCall,
    ToolCallDelta,
    ToolStart,
    UserMessage,
)
from enfold_cli._printer import EventPrinter
from enfold_cli._terminal import describe_message


def test_only_the_parents_text_is_the_answer():
    printer = EventPrinter(out := io.StringIO(), notes := io.StringIO())
    printer.show(ToolCallDelta(0, "p", "scout", "{}"))
    printer.show(SubagentEvent(("scout:p",), ToolStart(ToolCall("c", "look"))))
    printer.show(SubagentEvent(("scout:p",), Reply(AssistantMessage("Grey."))))
    printer.show(Reply(AssistantMessage("It rains.")))
    assert (out.getvalue(), notes.getvalue()) == ("It rains.\n", "scout -> look {}\n")


def test_a_file_is_shown_by_its_name():
    message = UserMessage([File(b"%PDF", "application/pdf", "q3.pdf")])
    assert [*describe_message(message)] == ["user:", "  [file q3.pdf, 4 bytes]"]
