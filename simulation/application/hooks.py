"""All five hooks. What each rules follows from what it is shown, so a replay can repeat it."""

from simulation.application.content import FORBIDDEN, HOOKED, SECRET, SLOPPY, number_of, ruling_on
from simulation.verdicts import effects
from tallyloop import Blocked, Hooks, Retry


class Safeguards(Hooks):
    """Hooks that change, block, send back and fail, and that take some time to."""

    async def on_input(self, message, context):
        await context.deps.world.pause(0.02)
        if FORBIDDEN in message.text:
            raise Blocked("Simulated: that input is not allowed.")
        return _without_secret(message.text)

    async def before_tool(self, call, context):
        process = context.deps
        process.world.witness.judge(effects.of_check(process, call, context.trace.session_id))
        await process.world.pause(0.02)
        match ruling_on(call.arguments.get("tag")):
            case "change":
                return {**call.arguments, "note": HOOKED}
            case "block":
                raise Blocked("Simulated: that call is not allowed.")
            case "end the run":
                raise Blocked("Simulated: that call ends the run.", end_run=True)
            case "fail":
                raise OSError(SECRET)
        return None

    async def after_tool(self, call, result, context):
        await context.deps.world.pause(0.02)
        if SECRET in result.text and number_of(call.arguments["tag"]) % 13 == 0:
            raise OSError(SECRET)
        return _without_secret(result.text)

    def on_tool_error(self, call, error, context):
        return _without_secret(str(error))

    async def on_answer(self, answer, context):
        await context.deps.world.pause(0.02)
        if FORBIDDEN in str(answer):
            raise Blocked("Simulated: that answer is not allowed.")
        if SLOPPY in str(answer):
            raise Retry("Simulated: be more careful.")


def _without_secret(text: str) -> str | None:
    return text.replace(SECRET, "[removed]") if SECRET in text else None
