"""The settings that a prediction changes."""

from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_count
from tallyloop.core.messages import Value
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.usage import Price

# No two tokenizers differ by more than this factor.
_MAX_TOKEN_RATIO = 10
# No session has so many results, so to keep these is to clear none.
ALL_RESULTS = 10**9


class Changes(Value, frozen=True, kw_only=True):
    """The arguments of `what_if`, which describes them. `None` leaves a setting as it was recorded.

    Raises:
        ConfigError: A value is invalid, or two do not go together.
    """

    model: str | GenerativeModel | None = None
    tool_result_max_tokens: int | None = None
    keep_results: int | None = None
    context_window: int | None = None
    price: Price | None = None
    token_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.context_window is not None:
            require_count("context_window", self.context_window, least=1)
        if self.tool_result_max_tokens is not None:
            require_count("tool_result_max_tokens", self.tool_result_max_tokens, least=0)
        if self.keep_results is not None:
            require_count("keep_results", self.keep_results, least=0)
        if not isinstance(self.price, Price | None):
            raise ConfigError("price must be a Price, such as Price(input='2.50', output='10').")
        if self.price is not None and not isinstance(self.model, str | None):
            raise ConfigError("A model object has its own price. Give the price to open_model.")
        if self.token_ratio is not None:
            self._check_token_ratio(self.token_ratio)

    @property
    def alters_requests(self) -> bool:
        """Whether the requests could differ even for the same model."""
        settings = (self.tool_result_max_tokens, self.keep_results, self.context_window)
        return any(setting is not None for setting in settings)

    def _check_token_ratio(self, ratio: float) -> None:
        if self.model is None:
            raise ConfigError("A token ratio describes another model, so give that model too.")
        is_number = isinstance(ratio, int | float)
        if not (is_number and 1 / _MAX_TOKEN_RATIO <= ratio <= _MAX_TOKEN_RATIO):
            raise ConfigError(
                f"The token ratio must be a number from {1 / _MAX_TOKEN_RATIO} to "
                f"{_MAX_TOKEN_RATIO}, such as 1.3, not {ratio!r}."
            )
