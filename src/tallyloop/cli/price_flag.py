"""Reading the value of `--price` and `--fallback-price`."""

from tallyloop import ConfigError, Price

_NAMED_RATES = ("cache_read", "cache_write", "searches")


def price_from(text: str) -> Price:
    """Return the price that is written as `IN,OUT`, and then any other rates as `,NAME=RATE`.

    Raises:
        ConfigError: It has another form, or a rate is not an amount of money.
    """
    rates = text.split(",")
    named = {}
    for rate in rates[2:]:
        name, _, amount = rate.partition("=")
        named[name.strip()] = amount
    if len(rates) != 2 + len(named) or not all(name in _NAMED_RATES for name in named):
        raise ConfigError(
            "Write IN,OUT in US dollars per million tokens, such as 2.50,10. "
            "For cached input, add ,cache_read=0.25 or ,cache_write=3.125. "
            "For the fee of a thousand web searches, write 2.50,10,searches=10."
        )
    return Price(rates[0], rates[1], **named)
