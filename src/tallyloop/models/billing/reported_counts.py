"""Works out a call's whole input and output from counts in OpenAI's style.

At OpenAI, the input count includes the cache and the output count includes the reasoning. Hosts
that imitate its two protocols may leave either out, and often only their total shows it.
"""

from typing import NamedTuple

# A total may be above its parts by the tokens of a stop sequence, as it is at Cerebras.
_MAX_STOP_SEQUENCE_TOKENS = 8


class ReportedCounts(NamedTuple):
    """The counts of a usage object, named like the fields of `Usage`. A missing one is `None`."""

    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None

    def completed(self, total: int | None) -> "ReportedCounts":
        """Return the counts with all that was left out of the input and the output added to them.

        Args:
            total: The host's own total of all tokens, if it gave one.
        """
        input_tokens, output = self.input_tokens, self.output_tokens
        if input_tokens is None or output is None:
            return self._with_missing_count(total)
        read, written = self.cache_read_tokens or 0, self.cache_write_tokens or 0
        reasoning = self.reasoning_tokens or 0
        if not total:
            # With no total, a part is known to be left out only if it is larger than its whole.
            if max(read, written) > input_tokens:
                input_tokens += read + written
            if reasoning > output:
                output += reasoning
            return self._replace(input_tokens=input_tokens, output_tokens=output)

        excess = total - input_tokens - output
        if excess <= 0:
            return self
        # Look for the counts that add up to just the excess. Those are what was left out.
        for of_reasoning in (reasoning, 0):
            for of_cache in (0, read + written, written, read):
                if of_reasoning + of_cache == excess:
                    return self._replace(
                        input_tokens=input_tokens + of_cache, output_tokens=output + of_reasoning
                    )
        if self.reasoning_tokens is not None and excess <= _MAX_STOP_SEQUENCE_TOKENS:
            return self
        if not input_tokens:
            return self._replace(input_tokens=excess)
        # What is left is reasoning that has no count of its own, as on Gemini's Chat Completions.
        return self._replace(output_tokens=output + excess, reasoning_tokens=reasoning or excess)

    def _with_missing_count(self, total: int | None) -> "ReportedCounts":
        if total and self.input_tokens and total > self.input_tokens:
            return self._replace(output_tokens=total - self.input_tokens)
        if total and self.output_tokens and total > self.output_tokens:
            return self._replace(input_tokens=total - self.output_tokens)
        return self
