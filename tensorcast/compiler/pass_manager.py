"""Runs every rewrite of a compilation, and counts, times, logs and dumps each one."""

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import nn
from torch.fx import GraphModule, Node

from tensorcast._compat.fake_tensors import FakeTensorMode, fake_mode_of, faking
from tensorcast._compat.frames import bypass_patches, detach_in_place_of_data
from tensorcast.compiler import pipeline
from tensorcast.compiler.user_passes import middle_stages
from tensorcast.compiler.weight_names import Sources, name_weights
from tensorcast.config.options import Options
from tensorcast.distributed import groups
from tensorcast.graph.canonicalize import fill_defaults
from tensorcast.graph.capture import capture
from tensorcast.graph.layouts import pin_inputs
from tensorcast.graph.nodes import inputs_of
from tensorcast.graph.program import Program, module_path
from tensorcast.graph.report import Report, Skip
from tensorcast.passes.context import PassContext
from tensorcast.passes.linears import weight_bytes
from tensorcast.passes.registry import STAGES, Rewrite, declared_rewrites, order_rewrites, run_rewrite
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError, require_choice
from tensorcast.utils.gc_utils import gc_paused
from tensorcast.utils.plugins import load_extensions

logger = logging.getLogger(__name__)
SHORTENED = "but an estimate of a named model replaces those matches only with disable='blocks'"


@contextlib.contextmanager
def timed(report: Report, stage: str) -> Iterator[None]:
    """Show a stage as progress, and add its time to the report."""
    start = time.perf_counter()
    try:
        with progress.shown(f"compiling, stage {stage}"):
            yield
    finally:
        seconds = time.perf_counter() - start
        report.seconds[stage] = report.seconds.get(stage, 0) + seconds
        logger.debug("stage %s took %.3f s", stage, seconds)


class PassManager:
    """Runs the stages for one backend's options. It reads the declarations anew for each graph.

    `rewrite` does everything from Dynamo's graph to the final program. `capture`, `run` and `finish` are its three
    parts, for callers that continue one program under several options.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        load_extensions()
        self._check_disabled_names()

    def _check_disabled_names(self) -> None:
        rewrites = declared_rewrites()
        optional = [rewrite.name for rewrite in rewrites if not rewrite.required]
        choices = dict.fromkeys([*middle_stages(self.options.passes), *optional, *pipeline.SWITCHES])
        required = {rewrite.name: rewrite.required for rewrite in rewrites if rewrite.required}
        for name in self.options.disable:
            if name in required and name not in choices:
                raise TensorcastError(f"{name!r} cannot be disabled: {required[name]}")
            require_choice("pass or rewrite to disable", name, choices)

    @property
    def rank(self) -> int:
        """Return this rank's position in its replica. An estimate describes rank 0."""
        return groups.rank() % self.options.parallel.replica_size if self.options.target == "triton" else 0

    def rewrites(self, stage: str) -> list[Rewrite]:
        """Return the rewrites that run in a built-in stage under these options, in order."""
        ordered = order_rewrites(declared_rewrites(), stage)
        wanted = [rewrite for rewrite in ordered if rewrite.when is None or rewrite.when(self.options)]
        return [rewrite for rewrite in wanted if rewrite.required or rewrite.name not in self.options.disable]

    def stages(self, start: str | None = None, stop: str | None = None) -> dict[str, list[Rewrite]]:
        """Return the stages between capture and lowering with their rewrites, from `start` up to before `stop`."""
        passes = middle_stages(self.options.passes)
        names = list(passes)
        first = 0 if start is None else names.index(start)
        end = len(names) if stop is None else names.index(stop)
        stages = {}
        for name in names[first:end]:
            users_pass = passes[name]
            if users_pass is not None:
                stages[name] = [Rewrite(name, name, users_pass, builtin=False)]
            elif pipeline.has_stage(name, self.options):
                stages[name] = self.rewrites(name)
        return stages

    @gc_paused()
    def rewrite(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        report: Report,
        owner: nn.Module | None = None,
        sources: Sources | None = None,
    ) -> Program:
        """Return Dynamo's graph after all passes. The report keeps a copy of each stage's result."""
        mode = fake_mode_of(inputs)
        program = self.capture(module, inputs, mode, report, owner, sources=sources)
        previous = "capture"
        with faking(mode):
            for stage, rewrites in self.stages().items():
                report.programs[previous] = program.copy()
                self._run_stage(stage, rewrites, program, report)
                previous = stage
            self.finish(program, report)
        report.programs[previous] = program
        return program

    def capture(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        mode: FakeTensorMode,
        report: Report,
        owner: nn.Module | None = None,
        copies: dict[str, int] | None = None,
        sources: Sources | None = None,
    ) -> Program:
        """Trace Dynamo's graph to ATen ops, and run the rewrites that need the whole graph.

        `owner` is the whole model, if it is known, and `copies` is `Program.copies`.
        """
        load_extensions()
        with timed(report, "capture"):
            detach_in_place_of_data(module)
            bypass_patches(module)
            top = capture(module, inputs, mode, hides_freeing=self.options.has_pipeline)
            if owner is not None:
                name_weights(top, module, inputs, owner, self.options)
            program = Program(top, copies or {})
            if sources is not None:
                sources.attach(program)
            with faking(mode):
                self._apply(self.rewrites("capture"), program, report, "capture")
        parameters = [node for node in inputs_of(top.graph) if node.meta["role"] == "parameter"]
        report.blocks = [len(program.calls(name)) for name in program.blocks]
        report.weight_bytes = sum(map(weight_bytes, parameters))
        return program

    def run(self, program: Program, report: Report, start: str | None = None, stop: str | None = None) -> Program:
        """Run the stages from `start` up to before `stop` on a program, in place. Its fake mode must be active."""
        for stage, rewrites in self.stages(start, stop).items():
            self._run_stage(stage, rewrites, program, report)
        return program

    def finish(self, program: Program, report: Report) -> Program:
        """Restore the layouts that a caller can observe, and check the placements. The fake mode must be active."""
        self.run_late("finish", program, report)
        program.cleanup()
        return program

    def run_late(self, stage: str, program: Program, report: Report) -> None:
        """Run "finish", "schedule" or "lower". The report counts them under its last stage, "lower" or "cost"."""
        self._apply(self.rewrites(stage), program, report, "cost" if self.options.target == "cost" else "lower")

    def _run_stage(self, stage: str, rewrites: Sequence[Rewrite], program: Program, report: Report) -> None:
        with timed(report, stage):
            if stage in self.options.disable:
                report.skipped.append(Skip(stage, "", "", "the pass is disabled"))
                return
            report.applied[stage] = Counter()
            self._apply(rewrites, program, report, stage)
            for module, _ in program.modules():
                for node in module.graph.nodes:
                    fill_defaults(node)
            program.cleanup()
            if stage not in STAGES:  # a user's pass, whose new nodes have fake values only now
                for module, _ in program.modules():
                    pin_inputs([node for node in module.graph.nodes if node.meta.get("made_by") == stage])

    def _apply(self, rewrites: Sequence[Rewrite], program: Program, report: Report, stage: str) -> None:
        """Run each rewrite on every distinct graph, and report a block's results once for each of its calls."""
        rank = self.rank
        contexts: dict[GraphModule, PassContext] = defaultdict(lambda: PassContext(self.options, rank, program=program))
        for rewrite in rewrites:
            start = time.perf_counter()
            crossed = self._blocks_to_inline(rewrite, program, report, stage)
            if crossed:
                _report_all(contexts, program, report, stage)
                contexts.clear()
                program.inline(crossed)
            count = 0
            for module, calls in list(program.modules()):
                contexts[module].repeated = module is not program.top
                count += run_rewrite(rewrite, module, contexts[module]) * len(calls)
            logger.debug("%s: %s applied %d times in %.3f s", stage, rewrite.name, count, time.perf_counter() - start)
            if count and self.options.dumps:
                report.rewrite_programs.append((stage, rewrite.name, program.copy()))
        _report_all(contexts, program, report, stage)

    def _blocks_to_inline(self, rewrite: Rewrite, program: Program, report: Report, stage: str) -> set[str]:
        """Return the blocks whose edges a pattern crosses, as a residual add and the next layer's norm do."""
        if rewrite.crossed_blocks is None or not program.blocks:
            return set()
        crossed = rewrite.crossed_blocks(program, PassContext(self.options, self.rank, rewrite=rewrite.name))
        if not crossed:
            return crossed
        is_shortened = any(count > 1 for count in program.copies.values())
        outcome = SHORTENED if is_shortened else "so each of their calls is compiled by itself"
        skip = Skip(stage, "", "", f"{rewrite.name}: it matches across the edges of repeated blocks, {outcome}")
        if skip not in report.skipped:
            report.skipped.append(skip)
        return set() if is_shortened else crossed


def _report_all(contexts: Mapping[GraphModule, PassContext], program: Program, report: Report, stage: str) -> None:
    for module, calls in program.modules():
        for call in calls:
            _report(contexts[module], call, report, stage)


def _report(context: PassContext, call: Node | None, report: Report, stage: str) -> None:
    """Add what a stage did to a graph to the report, with the module paths of one call of that graph."""
    applied = +context.applied
    if applied:
        report.applied.setdefault(stage, Counter()).update(applied)
    for path, op, reason, size in context.skipped:
        report.skipped.append(Skip(stage, module_path(path, call), op, reason, size))
