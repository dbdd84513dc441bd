"""A model and tool loop that survives a crash and records each model call exactly once."""

from importlib import import_module
from typing import TYPE_CHECKING

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.agent_file import load_agent
from tallyloop.config.handoff import handoff
from tallyloop.config.keywords import Settings
from tallyloop.config.preflight import PreflightError
from tallyloop.config.request import RequestCache, build_request
from tallyloop.config.retry import RetryPolicy
from tallyloop.context.policy import ContextPolicy
from tallyloop.core.approvals import CallRef
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext
from tallyloop.core.documents import PdfSupport
from tallyloop.core.draft import Draft
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    Cancelled,
    CheckpointError,
    ConfigError,
    ContextOverflow,
    Defer,
    DocumentError,
    ErrorKind,
    HookError,
    InputError,
    LeaseLost,
    ModelError,
    OutputError,
    Rejection,
    Retry,
    SessionBusy,
    StateError,
    StoreDamaged,
    StoreError,
    Suspended,
    TallyloopError,
    ToolError,
    UnknownSession,
)
from tallyloop.core.events import (
    CallRecorded,
    Cited,
    Compacted,
    ContextShrunk,
    ContextWarning,
    DraftDiscarded,
    Event,
    FallbackSkipped,
    FallbackTaken,
    GenerationStarted,
    HandedOff,
    HostedToolUsed,
    OutputDelta,
    Paused,
    RequestDelayed,
    RetryScheduled,
    TextDelta,
    ThinkingDelta,
    ToolArgumentsDelta,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    TraceContext,
    TurnFinished,
)
from tallyloop.core.fold import fold
from tallyloop.core.history import History
from tallyloop.core.hooks import Hooks
from tallyloop.core.hosted import CodeExecution, HostedSupport, Location, WebSearch
from tallyloop.core.limits import Limits, SpendingCap
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import (
    AssistantMessage,
    Citation,
    Document,
    Image,
    Message,
    OnUnknown,
    Opaque,
    Stop,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.output import OutputFormat, SchemaMode
from tallyloop.core.protocols import (
    ContextGuard,
    EventSink,
    GenerativeModel,
    MinimalExecutor,
    NullSink,
    RequestGate,
    ToolContext,
    ToolExecutor,
)
from tallyloop.core.records import Entry
from tallyloop.core.request import Request
from tallyloop.core.spending import Allowance, Balance, Shortfall
from tallyloop.core.state import AgentState, Phase, RunOutcome
from tallyloop.core.usage import CallRow, CallStatus, Price, Served, Totals, Usage, UsageSource
from tallyloop.core.waiting import Pending, Wait
from tallyloop.core.window import Window
from tallyloop.loop.agent import Agent
from tallyloop.loop.children import ToolUnfinished, run_subagent
from tallyloop.loop.host import Host
from tallyloop.store.decisions import StoredDecision
from tallyloop.store.endings import SessionEnding
from tallyloop.store.messages import StoredMessage
from tallyloop.store.store import Lease, SessionInfo, Store, open_store
from tallyloop.tools.options import tool
from tallyloop.tools.toolbox import Toolbox, Tools

# Models and sessions need aiohttp, which is slower to import than all the rest. Few use the others.
if TYPE_CHECKING:
    from tallyloop.models.http_model import HttpModel
    from tallyloop.models.profiles.profile import ModelProfile
    from tallyloop.models.providers import Provider, add_provider
    from tallyloop.models.schemas import SchemaRules
    from tallyloop.models.spec import open_model
    from tallyloop.runner import Runner
    from tallyloop.session.session import Session
    from tallyloop.session.subagent import subagent
    from tallyloop.store.auditing.audit import AuditReport, audit
    from tallyloop.store.auditing.checks import Finding
    from tallyloop.store.maintenance.copying import copy
    from tallyloop.store.maintenance.forgetting import ForgetReport, forget
    from tallyloop.store.maintenance.upgrading import UpgradeReport, upgrade
    from tallyloop.tools.mcp.address import MCPServerError
    from tallyloop.tools.mcp.server import MCPServer
    from tallyloop.tools.workspace.workspace import Workspace
else:
    _DEFERRED = {
        "HttpModel": "tallyloop.models.http_model",
        "ModelProfile": "tallyloop.models.profiles.profile",
        "Provider": "tallyloop.models.providers",
        "add_provider": "tallyloop.models.providers",
        "SchemaRules": "tallyloop.models.schemas",
        "open_model": "tallyloop.models.spec",
        "Session": "tallyloop.session",
        "subagent": "tallyloop.session",
        "Runner": "tallyloop.runner",
        "AuditReport": "tallyloop.store.auditing.audit",
        "Finding": "tallyloop.store.auditing.checks",
        "audit": "tallyloop.store.auditing.audit",
        "copy": "tallyloop.store.maintenance.copying",
        "ForgetReport": "tallyloop.store.maintenance.forgetting",
        "forget": "tallyloop.store.maintenance.forgetting",
        "UpgradeReport": "tallyloop.store.maintenance.upgrading",
        "upgrade": "tallyloop.store.maintenance.upgrading",
        "MCPServer": "tallyloop.tools.mcp.server",
        "MCPServerError": "tallyloop.tools.mcp.address",
        "Workspace": "tallyloop.tools.workspace.workspace",
    }

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module 'tallyloop' has no attribute {name!r}")
        return getattr(import_module(_DEFERRED[name]), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Agent",
    "AgentConfig",
    "AgentInteractionError",
    "AgentState",
    "Allowance",
    "AssistantMessage",
    "AuditReport",
    "Balance",
    "Blocked",
    "CallRecorded",
    "CallRef",
    "CallRow",
    "CallStatus",
    "CancelToken",
    "Cancelled",
    "CheckpointError",
    "Citation",
    "Cited",
    "CodeExecution",
    "Compacted",
    "ConfigError",
    "ContextGuard",
    "ContextOverflow",
    "ContextPolicy",
    "ContextShrunk",
    "ContextWarning",
    "Defer",
    "Document",
    "DocumentError",
    "Draft",
    "DraftDiscarded",
    "Entry",
    "ErrorKind",
    "Event",
    "EventSink",
    "FallbackSkipped",
    "FallbackTaken",
    "Finding",
    "ForgetReport",
    "GenerationStarted",
    "GenerativeModel",
    "HandedOff",
    "History",
    "HookError",
    "Hooks",
    "Host",
    "HostedSupport",
    "HostedToolUsed",
    "HttpModel",
    "Image",
    "InputError",
    "Lease",
    "LeaseLost",
    "Limits",
    "Location",
    "MCPServer",
    "MCPServerError",
    "MeasuredRequest",
    "Message",
    "MinimalExecutor",
    "ModelError",
    "ModelProfile",
    "NullSink",
    "OnUnknown",
    "Opaque",
    "OutputDelta",
    "OutputError",
    "OutputFormat",
    "Paused",
    "PdfSupport",
    "Pending",
    "Phase",
    "PreflightError",
    "Price",
    "Provider",
    "Rejection",
    "Request",
    "RequestCache",
    "RequestDelayed",
    "RequestGate",
    "Retry",
    "RetryPolicy",
    "RetryScheduled",
    "RunContext",
    "RunOutcome",
    "Runner",
    "SchemaMode",
    "SchemaRules",
    "Served",
    "Session",
    "SessionBusy",
    "SessionEnding",
    "SessionInfo",
    "Settings",
    "Shortfall",
    "SpendingCap",
    "StateError",
    "Stop",
    "Store",
    "StoreDamaged",
    "StoreError",
    "StoredDecision",
    "StoredMessage",
    "Suspended",
    "SystemMessage",
    "TallyloopError",
    "Text",
    "TextDelta",
    "Thinking",
    "ThinkingDelta",
    "ToolArgumentsDelta",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolExecutor",
    "ToolFinished",
    "ToolProgress",
    "ToolResult",
    "ToolSpec",
    "ToolStarted",
    "ToolStatus",
    "ToolUnfinished",
    "Toolbox",
    "Tools",
    "Totals",
    "TraceContext",
    "TurnFinished",
    "UnknownSession",
    "UpgradeReport",
    "Usage",
    "UsageSource",
    "UserMessage",
    "Wait",
    "WebSearch",
    "Window",
    "Workspace",
    "add_provider",
    "audit",
    "build_request",
    "copy",
    "fold",
    "forget",
    "handoff",
    "load_agent",
    "open_model",
    "open_store",
    "run_subagent",
    "subagent",
    "tool",
    "upgrade",
]
