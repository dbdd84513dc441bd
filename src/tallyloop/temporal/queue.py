"""`Queue`: submitting to sessions, answering them, and making the workers that run them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import Worker

from tallyloop import ConfigError
from tallyloop.frontend import require_seconds
from tallyloop.runner import (
    QueueError,
    Route,
    Scheduler,
    SessionFactory,
)
from tallyloop.store import Location
from tallyloop.temporal.connection import RPC_TIMEOUT, address_of, as_queue_errors
from tallyloop.temporal.plugin import SessionsPlugin
from tallyloop.temporal.workflow import WAKE, WORKFLOW, Job

# A live worker has asked Temporal for work within this time.
_LONGEST_LONG_POLL = timedelta(seconds=75)


class Queue(Scheduler):
    """A Temporal task queue, and the store that its submitters and workers share.

    A submitted input is stored first, and Temporal is told afterwards. So if a method raises
    `QueueError`, its change is already stored, and workers find it once they reach Temporal.
    Every method that uses the store raises `StoreError` if that cannot be reached.

    Example:
        queue = Queue(await connect(), "support", store="postgresql://app@db.internal/agents")
        async with queue.worker(partial(Session, config)):  # usually in another process
            sent = await queue.submit("Where is my order?", session="ticket-7")
            print((await queue.wait(sent)).outcome.text)

    Args:
        client: A Temporal client, from `connect` or your own.
        name: The task queue's name. Give each agent its own.
        store: As `open_store` takes it. Workers on several machines need PostgreSQL.
        heartbeat_seconds: How long a worker may be silent before another is given its sessions.
        make_session: The workers' own function. Decisions are then made on such a session, so that
            its hooks see a supplied result and its tools check an approver's edit.

    Attributes:
        client: The Temporal client.
        name: The task queue's name.
        store: The `Store`.

    Raises:
        ConfigError: The name, the store or `heartbeat_seconds` is not valid.
    """

    def __init__(
        self,
        client: Client,
        name: str = "tallyloop",
        *,
        store: Location = None,
        heartbeat_seconds: float = 15.0,
        make_session: SessionFactory | None = None,
    ) -> None:
        super().__init__(name, store, make_session)
        require_seconds("heartbeat_seconds", heartbeat_seconds)
        if not 1 <= heartbeat_seconds <= 86_400:
            raise ConfigError("heartbeat_seconds must be from 1 to 86,400.")
        self.client = client
        self._heartbeat_seconds = float(heartbeat_seconds)

    # Running sessions

    def plugin(self, make_session: SessionFactory, *, output: Any = None) -> SimplePlugin:
        """Return a plugin that makes your own Temporal `Worker` run this queue's sessions too.

        Args:
            make_session: A plain or async function of `id=` and `store=` that returns a `Session`
                with those two, such as `partial(Session, config)`. Runs have all the settings of
                that session. If it has a parameter `labels`, it is given the session's.
            output: The type of every answer. This queue's `wait` gives its value as
                `outcome.output`, and another's does if it is passed the type.

        Returns:
            An item for the `plugins` of a `Worker` whose task queue is this queue's `name`.

        Raises:
            ConfigError: `make_session` is not a function.
        """
        plugin = SessionsPlugin(
            make_session,
            output,
            store=self.store,
            queue_name=self.name,
            namespace=self.client.namespace,
            start_workflow=partial(self._wake, signal=False),
        )
        self._make_running_session, self._output = make_session, output
        return plugin

    def worker(self, make_session: SessionFactory, *, output: Any = None, **options: Any) -> Worker:
        """Return a Temporal `Worker` that runs this queue's sessions and nothing else.

        Args:
            make_session: As for `plugin`.
            output: As for `plugin`.
            **options: Passed to `Worker`. `max_concurrent_activities` bounds the sessions that run
                at once, and `graceful_shutdown_timeout` (25 seconds) is how long running tools
                get to finish when it stops.

        Returns:
            The worker, not yet started. Use it with `async with`, or await its `run()`.

        Raises:
            ConfigError: `make_session` is not a function.
        """
        defaults: dict[str, Any] = {
            "graceful_shutdown_timeout": timedelta(seconds=25),
            # Histories this short replay at once, and no task then waits for a dead worker's cache.
            "max_cached_workflows": 0,
        }
        plugins = [*options.pop("plugins", ()), self.plugin(make_session, output=output)]
        return Worker(self.client, task_queue=self.name, plugins=plugins, **(defaults | options))

    async def has_workers(self) -> bool:
        """Return whether any worker has asked for work lately.

        A worker that was killed still counts for about a minute.

        Raises:
            QueueError: Temporal cannot be reached.
        """
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=self.name),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        with as_queue_errors(self.client):
            service = self.client.workflow_service
            reply = await service.describe_task_queue(request, timeout=RPC_TIMEOUT)
        since = datetime.now(UTC) - _LONGEST_LONG_POLL
        return any(poller.last_access_time.ToDatetime(UTC) > since for poller in reply.pollers)

    # Temporal

    def workflow_id(self, session: str) -> str:
        """Return the id of a session's workflow, by which Temporal's own tools find it.

        Args:
            session: The session's id.
        """
        return f"tallyloop/{self.name}/{session}"

    @property
    def _route(self) -> Route:
        return Route(self.name, self.client.namespace, address_of(self.client))

    async def _wake(self, session: str, submission: str, *, signal: bool) -> None:
        """Start the workflow. If it is running already, `signal` makes it look for work again."""
        job = Job(session, submission, self._heartbeat_seconds)
        advice = f"Session {session} has it stored, and goes on once its workers reach Temporal."
        with as_queue_errors(self.client, advice):
            await self.client.start_workflow(
                WORKFLOW,
                job,
                id=self.workflow_id(session),
                task_queue=self.name,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                task_timeout=timedelta(seconds=min(self._heartbeat_seconds, 10)),
                start_signal=WAKE if signal else None,
                start_signal_args=[job] if signal else [],
                rpc_timeout=RPC_TIMEOUT,
            )

    async def _check_workers(self, session: str) -> None:
        """Workers record every failure in the store, unless they were given a different store."""
        with suppress(RPCError):
            handle = self.client.get_workflow_handle(self.workflow_id(session))
            status = (await handle.describe(rpc_timeout=RPC_TIMEOUT)).status
            if status is WorkflowExecutionStatus.FAILED:
                raise QueueError(
                    f"The workers of the queue {self.name} cannot use session {session}, and their "
                    f"log says why. Check that their store is {self.store.name}."
                )
