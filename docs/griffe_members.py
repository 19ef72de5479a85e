"""Leaves out of the reference the members that only a class's own code uses."""

import griffe


class HideInternals(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        for name, member in list(cls.members.items()):
            if not member.is_alias and not member.docstring and is_internal(member, cls):
                del cls.members[name]


def is_internal(member, cls):
    init = cls.members.get("__init__")
    if member.is_attribute:
        return init is not None and init.lineno <= member.lineno <= init.endlineno
    # The methods of a built-in are its hooks, which an agent calls and a user does not.
    return member is not init and cls.path.startswith("enfold_middleware.")
