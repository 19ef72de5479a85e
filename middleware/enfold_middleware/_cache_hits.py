"""The mark on a reply that `Cache` gave, for those who count or report usage."""

from enfold import AssistantMessage, Usage

FREE = Usage()


def from_cache(reply: AssistantMessage) -> bool:
    """Tells a hit from the reply of a server that reports no usage."""
    return reply.usage is FREE
