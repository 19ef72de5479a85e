"""Leaves out of the reference the members that a user of a class has no need for."""

import griffe

# An agent uses these of a built-in middleware, and a user does not. `Middleware` describes them.
HOOKS = ("before_", "after_", "wrap_", "transform_")
PROTOCOL = {"approves", "control", "divided", "guard", "inherit", "instrument", "lifespan"}
PROTOCOL |= {"reviews", "specialists", "state_schema"}


class HideInternals(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        for name, member in list(cls.members.items()):
            if name != "__init__" and not member.is_alias and is_internal(member, cls):
                del cls.members[name]


def is_internal(member, cls):
    built_in = cls.path.startswith("enfold_middleware.")
    if built_in and (member.name in PROTOCOL or member.name.startswith(HOOKS)):
        return True
    if member.docstring:
        return False
    if member.is_attribute and str(member.value) == "_read_only":  # a method that only refuses
        return True
    if member.is_attribute:
        init = cls.members.get("__init__")
        return init is not None and init.lineno <= member.lineno <= init.endlineno
    return built_in
