"""`tensorcast verify --ranks N`: compares a small random model under several layouts with its unsharded self."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

from tensorcast.compiler.backend import reports
from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import groups
from tensorcast.graph.nodes import op_name
from tensorcast.graph.report import Report
from tensorcast.hf.prepared import prepare
from tensorcast.ops.registry import our_specs

TOLERANCE = 1e-4  # of the logits' norm, in fp32
VOCABULARY = 251
NEW_TOKENS = 6
LONG_PROMPT = 70  # two of these exceed the tokens for which experts use their decode path
FIXED_POINT = 1e6  # ranks exchange integers
NOT_OUR_KERNELS = ("PyTorch body", "torch.distributed", "inductor")


@dataclass(frozen=True)
class Verdict:
    layout: str
    backend: str
    collectives: str
    kernels: int  # how many ops of the last graph ran on our kernels, in all stages of a pipeline together
    replays: int  # how many steps replayed a CUDA graph
    error: float  # the worst rank's, as a share of the tolerance

    @property
    def passed(self) -> bool:
        return self.error <= 1

    @property
    def status(self) -> str:
        return "passed" if self.passed else "FAILED"


def _model(ranks: int, device: torch.device) -> transformers.PreTrainedModel:
    """Build a model with one dense layer and one MoE layer. Every rank draws the same weights."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2 * ranks,
        num_key_value_heads=ranks,
        head_dim=16,
        intermediate_size=32 * ranks,
        moe_intermediate_size=16 * ranks,
        num_experts=2 * ranks + 2,
        num_experts_per_tok=2,
        mlp_only_layers=[0],
        eos_token_id=None,
    )
    model = transformers.Qwen3MoeForCausalLM(config).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5
        parameter.data = noise + 1 if parameter.ndim == 1 else noise  # norm weights lie around 1
    return model.to(device)


def _layouts(ranks: int) -> dict[str, ParallelConfig]:
    layouts = {
        "tensor, sequence": ParallelConfig(
            world_size=ranks, tensor_parallel_size=ranks, embedding_parallel="row", sequence_parallel=True
        ),
        "data, tensor, expert": ParallelConfig(
            world_size=ranks,
            mlp_tensor_parallel_size=ranks,
            lmhead_tensor_parallel_size=ranks,
            expert_parallel_size=ranks,
        ),
    }
    if ranks % 2 == 0:
        half = ranks // 2
        stages = ParallelConfig(tensor_parallel_size=half, expert_parallel_size=half, pipeline_parallel_size=2)
        layouts = {"pipeline": stages} | layouts
    return layouts


def _generated_logits(model: transformers.PreTrainedModel, dp_rank: int, device: torch.device) -> Tensor:
    """Generate from prompts and to a length that depend on the DP rank, so that the ranks' token counts differ."""
    length = LONG_PROMPT if dp_rank == 0 else 3 + dp_rank
    ids = torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(dp_rank)).to(device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS + dp_rank % 2,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    return torch.stack(output.logits)


def _worst_error(found: Tensor, expected: Tensor, ranks: int) -> float:
    error = ((found - expected).norm() / expected.norm() / TOLERANCE).nan_to_num(1e6, 1e6).item()
    errors = groups.gather_numbers([round(error * FIXED_POINT)], ranks)
    return max(number for (number,) in errors) / FIXED_POINT


def _collectives_in(compiled: list[Report]) -> str:
    names = [op_name(spec.op) for spec in our_specs() if spec.traits.is_collective]
    return ", ".join(name.partition(".")[2] for name in names if any(report.count(name) for report in compiled))


def _count_kernels(report: Report, config: ParallelConfig) -> int:
    own = sum(choice.kernel not in NOT_OUR_KERNELS for choice in report.kernels)
    by_stage = groups.gather_in_dp_rank([own], config)[:: config.tensor_parallel_size]
    return sum(count for (count,) in by_stage)


def _verdict(name: str, config: ParallelConfig, device: torch.device) -> Verdict:
    model = _model(config.world_size, device)
    dp_rank = config.dp_rank_of(groups.rank())
    sharded = prepare(copy.deepcopy(model), parallel=config, disable="lone_ranks" if config.world_size == 1 else ())
    expected = _generated_logits(model, dp_rank, device)
    found = _generated_logits(sharded, dp_rank, device)
    compiled = reports(sharded)
    return Verdict(
        layout=name,
        backend="nccl" if device.type == "cuda" and groups.uses_nccl() else "gloo",
        collectives=_collectives_in(compiled),
        kernels=_count_kernels(compiled[-1], config),
        replays=sum(report.replays for report in compiled),
        error=_worst_error(found, expected, config.world_size),
    )


def check_ranks(ranks: int) -> Iterator[Verdict]:
    """Yield a verdict for each layout. Every rank must call it."""
    device = groups.own_device()
    with torch.no_grad():
        for name, config in _layouts(ranks).items():
            yield _verdict(name, config, device)
