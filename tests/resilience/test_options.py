import pytest

import enfold_middleware as m
from enfold.testing import ScriptedModel


@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        (m.Hedge, "delay", None),
        (lambda **given: m.Hedge(1, **given), "budget", 3),
        (m.CircuitBreaker, "reset_after", None),
        (m.ModelRetry, "max_delay", None),
        (m.RetryBudget, "ratio", None),
        (m.Cache, "ttl", "1h"),
        (m.Cache, "max_entries", None),
        (m.Budget, "tokens", True),
        (m.ToolPermission, "check", True),
        (lambda **rule: m.HumanInTheLoop({"pay": rule}), "when", True),
        (lambda **rule: m.HumanInTheLoop({"pay": rule}), "description", None),
        (lambda **given: m.AutoApprove(ScriptedModel([]), **given), "timeout", -1),
        (lambda **given: m.Moderation(bool, **given), "timeout", "30"),
        (lambda **given: m.OutputValidator(bool, **given), "max_retries", 1.5),
        (lambda **given: m.Shell(execution_policy="host", **given), "command_timeout", None),
        (m.Filesystem, "max_file_size_mb", None),
        (m.PromptCaching, "min_messages_to_cache", None),
        (m.ToolSearch, "k", 2.5),
        (m.ToolSelector, "max_tools", 2.5),
    ],
)
def test_an_option_that_would_fail_in_a_run_is_refused_at_once(make, option, value):
    with pytest.raises((TypeError, ValueError), match=f"{option} is {value!r}. Give"):
        make(**{option: value})
