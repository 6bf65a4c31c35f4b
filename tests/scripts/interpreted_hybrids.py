"""Generates with hybrid models on the real kernels, and prints the errors as JSON. Run it with TRITON_INTERPRET=1."""

import copy
import json
from unittest import mock

import torch

import tensorcast as tc
from benchmarks.breadth.tiny import tiny_causal_model
from tensorcast.kernels import scan
from tests.scripts.interpreter import speed_up


def logprob_errors(kind):
    """Return the worst error of the sampled tokens' logprobs in fp16, and then that of eager, against fp32."""
    torch.manual_seed(0)
    model = tiny_causal_model(kind).half()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    prompts = [torch.randint(3, 100, (length,)).tolist() for length in (3, 21)]
    with mock.patch.object(scan, "launch", side_effect=scan.launch) as launch:
        results = tc.generate(model, prompts, 3, min_new_tokens=3, prefill_chunk=16, logprobs=0)
    assert len({call.args[0] for call in launch.call_args_list}) == 3
    ours, eagers = [], []
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result])
        rounded, expected = (m(ids).logits[0, -4:-1].float().log_softmax(-1)[range(3), result] for m in (eager, exact))
        ours.append(torch.tensor([next(iter(row.values())) for row in result.logprobs]) - expected)
        eagers.append(rounded - expected)
    return [torch.cat(errors).abs().max().item() for errors in (ours, eagers)]


if __name__ == "__main__":
    speed_up()
    with torch.no_grad():
        print(json.dumps({kind: logprob_errors(kind) for kind in ("qwen3_5_text", "nemotron_h")}))
