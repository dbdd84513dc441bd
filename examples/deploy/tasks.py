"""A Celery task that takes one turn, and may safely be delivered again.

See docs/guides/deploying.md.

export CELERY_BROKER_URL=...      # needs OPENAI_API_KEY too
celery --app tasks worker         # in this folder
python -c 'import tasks; tasks.answer.delay("acme", "Refund order 7.")'
"""

import asyncio

from agent import conversation
from celery import Celery, Task

import tallyloop as tl

app = Celery("tasks")
# A task goes back to the queue if its process dies.
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=1)


@app.task(
    bind=True,
    autoretry_for=(tl.SessionBusy, tl.CheckpointError),
    retry_backoff=True,
    max_retries=10,
)
def answer(task: Task, tenant: str, prompt: str) -> dict[str, str]:
    """Every delivery of a task has the same id, and so finds the same session."""
    outcome = asyncio.run(ask_once(conversation(tenant, task.request.id), prompt))
    return {"text": outcome.text, "stop": outcome.stop.value}


async def ask_once(session: tl.Session, prompt: str) -> tl.RunOutcome:
    """Asking again would be a second turn, whose tools could repeat what the first one's did."""
    async with session:  # No other delivery can come between the check and the turn.
        if session.history:
            return await session.resume()
        return await session.ask(prompt)
