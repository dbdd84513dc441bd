"""What follows a reply that its provider paused while it ran tools of its own."""

from tallyloop.core.messages import AssistantMessage, UserMessage

# The model that paused takes its reply up again, and is not sent this. Any other model is.
AFTER_PAUSE = UserMessage(
    "Your reply was interrupted while tools ran on the provider's servers, and their results may "
    "be missing here. Use tools again if you need to, and give your whole answer from the start.",
    automatic=True,
)


def has_resume_data(reply: AssistantMessage) -> bool:
    """Say whether the provider can take this reply up again, after a pause or the output cap."""
    return reply.opaque is not None and "resume" in reply.opaque


def was_paused(reply: AssistantMessage) -> bool:
    """Say whether the provider paused this reply, as opposed to cutting it off at the cap."""
    return reply.opaque is not None and reply.opaque.get("resume") is True
