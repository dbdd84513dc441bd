"""The codes and wordings by which providers' errors are known. This file is only data.

Codes are in lower case. The patterns are matched against lower-case text, in which each quoted name
has become `''`. They are compiled on first use, so a process that meets no error pays nothing.
"""

from tallyloop.core.errors import ErrorKind

IMAGE_CODES = frozenset(
    {
        "empty_image_file",
        "failed_to_download_image",
        "image_content_policy_violation",
        "image_download_failed",
        "image_file_not_found",
        "image_file_too_large",
        "image_not_found",
        "image_parse_error",
        "image_too_large",
        "image_too_small",
        "invalid_base64_image",
        "invalid_image",
        "invalid_image_format",
        "invalid_image_mode",
        "invalid_image_url",
        "multimodal_not_enabled",
        "unsupported_image_format",
        "unsupported_image_media_type",
    }
)
# With these, the server rejects what the model wrote, and not what we sent.
BAD_REPLY_CODES = frozenset({"tool_use_failed", "output_parse_failed", "json_validate_failed"})

# Each of these codes has one meaning, whatever the status. If there are several, the first wins.
DECISIVE_CODES = {
    ErrorKind.SAFETY: {
        "bio_policy",
        "content_filter",
        "content_filtered",
        "content_policy_violation",
        "contentfilter",
        "cyber_policy",
        "data_inspection_failed",
        "datainspectionfailed",
        "guardrail_intervened",
        "image_content_policy_violation",
        "misalignment_policy_violation",
        "moderation_blocked",
        "prohibited_content",
        "refusal",
        "responsibleaipolicyviolation",
        "safety",
        "sensitivecontentdetected",
    },
    ErrorKind.QUOTA: {
        "arrearage",
        "billing_disabled",
        "billing_error",
        "billing_hard_limit_reached",
        "billing_not_active",
        "budget_exceeded",
        "credit_balance_exhausted",
        "enforced_spend_limit_reached",
        "exceeded_current_quota_error",
        "insufficient_balance",
        "insufficient_balance_error",
        "insufficient_credits",
        "insufficient_funds",
        "insufficient_quota",
        "insufficient_user_quota",
        "payment_required",
        "servicequotaexceededexception",
        "usage_limit_reached",
    },
    ErrorKind.OVERFLOW: {
        "context_length_exceeded",
        "context_window_exceeded",
        "exceed_context_size_error",
        "model_context_window_exceeded",
        "model_max_prompt_tokens_exceeded",
        "prompt_too_long",
        "too_many_prompt_tokens",
    },
    ErrorKind.AUTH: {
        "api_key_invalid",
        "expiredtokenexception",
        "incompletesignatureexception",
        "invalid_api_key",
        "invalidsignatureexception",
        "unrecognizedclientexception",
        "wrong_api_key",
    },
    ErrorKind.NOT_FOUND: {
        "deploymentnotfound",
        "invalid_model",
        "model_decommissioned",
        "model_not_found",
        "previous_response_not_found",
    },
    ErrorKind.BAD_REQUEST: {
        *IMAGE_CODES,
        *BAD_REPLY_CODES,
        "data_residency_mismatch",
        "invalid_function_parameters",
        "invalid_json_schema",
        "unknown_parameter",
        "unsupported_parameter",
    },
    ErrorKind.TRANSIENT: {"modelnotreadyexception"},  # Bedrock sends it as a 429.
}
# Each of these codes says only as much as an HTTP status does. It stands in for one in a stream.
STATUS_BY_CODE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "rate_limit_reached_error": 429,
    "rate_limited": 429,
    "ratelimitreached": 429,
    "resource_exhausted": 429,
    "throttling": 429,
    "throttlingexception": 429,
    "too_many_requests": 429,
    "too_many_requests_error": 429,
    "authentication": 401,
    "authentication_error": 401,
    "unauthenticated": 401,
    "accessdeniedexception": 403,
    "permission_denied": 403,
    "permission_error": 403,
    "not_found": 404,
    "not_found_error": 404,
    "resourcenotfoundexception": 404,
    "modeltimeoutexception": 408,
    "payload_too_large": 413,
    "request_too_large": 413,
    "api_error": 500,
    "internalserverexception": 500,
    "server_error": 500,
    "overloaded_error": 503,
    "provider_overloaded": 503,
    "server_is_overloaded": 503,
    "serviceunavailableexception": 503,
    "bad_request": 400,
    "badrequesterror": 400,
    "failed_precondition": 400,
    "validationexception": 400,
}

SAFETY = (
    r"content (?:management |filtering |moderation |safety |usage )?polic(?:y|ies)"
    r"|violat\w+ .{0,30}(?:usage|safety|guardrail) (?:polic|guideline)|(?:our|the) safety system"
    r"|(?:blocked|rejected|flagged|filtered|stopped)\b.{0,50}"
    r"\b(?:moderation|guardrails?|safety|content filter(?:ing|s)?)\b"
    r"|for safety reasons"
    r"|requires moderation|(?:input|prompt|content|request) was flagged|prompt injection"
    r"|(?:inappropriate|unsafe|sensitive|prohibited) content|content exists risk"
    r"|considered high risk|sensitive.{0,20}\(102[67]\)|new_sensitive|敏感内容|内容.{0,6}违规"
)
# In a server's own error, these say that it is down or busy, whatever other words it uses.
OUTAGE = (
    r"\b(?:unavailable|overloaded|timed out|timeout|took too long|queue|try (?:again )?later)\b"
)
EMPTY_BALANCE = (
    r"insufficient[ _](?:account )?(?:balance|credit|funds|quota)|credit.balance|available credits"
    r"|(?:balance|credits?) (?:is |are |has been |have been )?"
    r"(?:too low|insufficient|exhausted|depleted|not enough)"
    r"|(?:out of|not enough|\bno|no remaining|n't have any|requires more) (?:credits|funds|balance)"
    r"|api usage limits|spend(?:ing)?[ _](?:limit|cap)|billing (?:hard )?limit|key limit exceeded"
    r"|budget (?:has been |limit )?exceeded|payment required|in arrears|overdue.payment"
    r"|余额不足|余额已用|欠费|额度不足|额度已用|残高が?不足|saldo insuficiente|solde insuffisant"
    r"|недостаточно средств"
)
# Google's errors list the quotas that were passed. A daily one, or one of zero, is soon met again.
SPENT_QUOTA_FIELDS = r"quotaid.{0,80}perday|limit: 0\b|free-models-per-day"
# These mean a spent quota only if the provider does not say how long to wait.
LONG_QUOTA = r"exceeded your current quota|per.day|\b(?:daily|weekly|monthly)\b"
RATE_LIMIT = (
    r"\brate.?limit(?:ed|s|error)?\b|too many requests|(?:tokens|requests) per (?:min|sec|hour|day)"
    r"|\b[tr]p[md]\b|throttl|too many tokens, please wait|频率|限流|请求过[于多]|并发数过高"
)
# The first number is a rate limit, and the second is what this one request needs of it.
LIMIT_AND_REQUESTED = r"\blimit:? (\d{1,12}), (?:used:? \d+, )?requested:? ~?(\d{1,12})"
AUTH = r"api.key (?:is )?(?:not valid|invalid|expired)|(?:incorrect|invalid) api.key"
NOT_FOUND = (
    r"model.not.found|invalid.model(?: id| name|:| '|\W*$)|model not exist"
    r"|not a valid model|not supported model"
    r"|supported api model names|model identifier is invalid|unknown model|no such model"
    r"|model (?:\S+ )?(?:does not exist|not found)|模型不存在"
)

WINDOW = r"context (?:length|window|size|limit)"
_EXCESS = (
    r"(?:exceed|too (?:long|large|big|many)|(?:long|larg|great)er than(?! or equal)"
    r"|\bover\b|overflow)"
)
# A bare "too long" is no sign of an overflow, because errors about ids and names say that too.
OVERFLOW = (
    rf"{_EXCESS}.{{0,80}}{WINDOW}|{WINDOW}.{{0,80}}(?:{_EXCESS}|\bfull\b|reached|only \d)"
    rf"|max(?:imum|\.)? (?:allowed |supported )?(?:{WINDOW}|(?:prompt|model|input|sequence) len)"
    rf"|\bfit\b.{{0,30}}{WINDOW}|context_length_exceeded|contextwindowexceeded"
    r"|\b(?:prompt|input|conversation|messages|context) (?:is |was |are )?too (?:long|large)"
    rf"|(?:prompt|input|request|total|message) (?:tokens?|length)\b.{{0,50}}{_EXCESS}"
    rf"|{_EXCESS}.{{0,40}}(?:token limit|(?:input|prompt) (?:length|tokens|limit)|max_model_len)"
    rf"|\btokens\b.{{0,20}}{_EXCESS}.{{0,30}}(?:limit|max)|{_EXCESS}.{{0,30}}max\w* .{{0,20}}tokens"
    r"|too many (?:input |prompt )?tokens|token limit (?:is |was )?(?:exceeded|reached)"
    r"|reduce the length of the (?:messages|prompt|input)|range of input length"
    r"|prompt exceeds max|current length is \d+ while limit|tokens \+ \S+ must be"
    r"|\b(?:input|prompt|conversation) exceeds (?:the |this )?model|payload size exceeds"
    r"|too many total text bytes"
    r"|no user query found"  # Ollama has cut the prompt so far that the question is gone.
    r"|(?:上下文|输入|prompt|tokens?).{0,12}(?:超长|过长|超过|超出)|超[过出].{0,12}(?:上下文|最大长度)"
    r"|コンテキスト.{0,20}超え|longitud (?:máxima )?del? contexto"
    r"|longueur (?:maximale )?d[eu] contexte|kontextlänge|длин\w+ контекста"
)
# A wording that is new is still an overflow if it has all three of these.
OVERFLOW_PARTS = (
    r"\b(?:prompt|input|request|messages?|conversation|history)\b",
    r"\btokens\b",
    rf"{_EXCESS}|\b(?:above|beyond|more than|at most)\b|only (?:supports|allows|accepts)",
)
# An overflow error may name the model's limit, and the tokens that the provider counted.
_COUNT = r"(\d{1,3}(?:,\d{3}){1,2}|\d{3,9})\b"
WINDOW_TOKENS = (
    r"(?:'n_ctx': |(?:context|max\w* (?:\w+ )?(?:prompt|input|model|sequence))"
    r" (?:length|size|window|limit)"
    r"(?: is| of)?(?: only)?:? \(?|token limit(?: is| of)?:? |limit (?:of|is) |allowed \("
    r"|(?<!bytes: )\b\d+ (?:tokens )?> |must be <= |should be \[1, |model with |max input tokens: )"
    rf"{_COUNT}(?! (?:tokens )?(?:exceeds|is|\+|>)|\) (?:exceeds|is)| (?:bytes|characters))"
)
# vLLM's "at least" is only a lower bound, so it is left out.
COUNTED_TOKENS = (
    r"(?:'n_prompt_tokens': |too long: |count \(|count of |resulted in |(?:prompt|request) contains"
    rf" |current length is |the input \(|input token count: ){_COUNT}"
)

OUTPUT_CAP_FIELD = r"max[_ ]?(?:(?:completion|output|new)[_ ]?)?tokens"
OUTPUT_CAP = (
    rf"{OUTPUT_CAP_FIELD}\W{{0,4}}(?:\(?\d+\)?\W{{0,2}})?(?:>|must|should|cannot|can't|exceeds"
    r"|is (?:too large|greater|larger|above)|value)"
    rf"|(?:range of|invalid) \W?{OUTPUT_CAP_FIELD}|maximum tokens you requested"
    r"|too many (?:output|completion) tokens"
    r"|maximum (?:allowed )?(?:number of )?(?:output|completion) tokens"
)
# An error that counts the input as well is about the window that the two share.
INPUT_TOO = r"(?:input|prompt)s?\W{1,2}(?:tokens|length)|in the messages|of text input"
REQUESTED_OUTPUT = (
    r"is too large: (\d{1,9})|(\d{1,9}) (?:tokens )?(?:in|for) the (?:completion|output)"
    r"|requested (\d{1,9}) output tokens"
)

BAD_REPLY = (
    r"(?:error parsing|failed to parse) (?:the )?(?:tool.call|input at pos)|tool call validation"
    r"|failed to call a function|malformed_function_call|invalid sequence as part of tooluse"
)
# These name the definition of a tool or an output type, whose names may be any words at all.
DEFINITION_PARAM = r"(?:tools|functions|response_format|text\.format|output_config)\b"
DEFINITION = r"invalid (?:json )?schema|\btools(?:\.\d|\[\d)|function_?declarations"
ABOUT_A_DEFINITION = r"\b(?:tools?|functions?|schema|propert(?:y|ies))\b"
IMAGE = (
    r"(?<![\w/-])(?:images?|image_url|input_image)(?![\w/-])|图片|图像"
    r"|(?:not an?|support) (?:multi-?modal|vision)|(?:multi-?modal|vision) \w* ?is not"
)
IMAGE_PARAM = r"(?:messages|input|contents)\b.*\bimage(?:_url)?\b"
IMAGE_PART = r"(?:variant|type|value):? \W{1,2}(?:image_url|input_image)\b|mime.?type.{0,30}image/"
# Servers that run a model themselves answer 500 to requests that they will never take.
IMAGE_REFUSED = (
    r"image input is not supported|missing data required for image|image: unknown format"
    r"|(?:not|n't) support images?\b"
    r"|(?:could not|failed to|unable to) (?:process|load|decode) (?:the )?image"
)
SETTING_REFUSED = (
    r"(?:does not|doesn't) support|not supported|unsupported|requires --|cannot (?:use|specify)"
    r"|schema conversion failed|failed to (?:parse grammar|parse tools)|invalid (?:json schema"
    r"|format|tool_choice|think value)|jinja exception|roles must alternate|is incompatible with"
)
# The provider has rejected a signature, reasoning item or response id that it once gave us.
STALE = (
    r"bound to a different conversation|signature.{0,10} in .{0,10}thinking|thought.signature"
    r"|thinking.{0,80}cannot be modified|encrypted.content|previous_response_not_found"
    r"|item.{0,20}'rs_|reasoning.{0,3} item|without a corresponding"
    r"|item.{0,20}'(ws|ci)_|container.{0,60}(expired|not found)|expected container_id"
)
