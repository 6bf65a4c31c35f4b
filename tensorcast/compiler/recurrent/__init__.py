"""Puts the recurrent ops into a graph, where transformers calls its functions for scans and causal convolutions.

Traced as they are, those functions unroll into a loop over the tokens, which no pattern could match.
"""

from tensorcast.compiler.recurrent.binding import noting_declined_calls, tracing_recurrent_ops

__all__ = ["noting_declined_calls", "tracing_recurrent_ops"]
