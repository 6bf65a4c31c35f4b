"""Lists the recurrent ops, for the code that treats them alike."""

from tensorcast.ops.recurrent_conv import causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import paged_ssd_scan, ssd_scan

PLAIN_RECURRENT = causal_conv, gated_delta_rule, ssd_scan
PAGED_RECURRENT = paged_causal_conv, paged_gated_delta_rule, paged_ssd_scan  # each writes its argument `state`
