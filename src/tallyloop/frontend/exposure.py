"""Whether other machines can reach a server, and what it then needs."""

from tallyloop.core.errors import ConfigError
from tallyloop.core.loopback import is_loopback

# A server's token must have at least this many characters.
MIN_TOKEN_CHARS = 16


def check_exposure(
    host: str, token: str | None, variable: str, *, alternative: str | None = None
) -> None:
    """Raise `ConfigError` if a server's token is short, or is missing where others could connect.

    Args:
        host: The address that the server is to listen on.
        token: The secret that its clients must present, if there is one.
        variable: The environment variable that the error advises setting.
        alternative: Another way to protect the server, for that advice.
    """
    if token is None and not is_loopback(host):
        otherwise = f", or {alternative}" if alternative else ""
        raise ConfigError(
            f"Other machines could reach {host!r} and read every prompt, so it needs a token. "
            f"Set {variable} to a secret of {MIN_TOKEN_CHARS} characters or more{otherwise}."
        )
    if token is not None and len(token) < MIN_TOKEN_CHARS:
        raise ConfigError(f"The token is too short. Use {MIN_TOKEN_CHARS} characters or more.")
