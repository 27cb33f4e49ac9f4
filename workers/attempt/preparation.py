"""Prepares what an attempt's ranks need on a node: files, interpreter, variables, snapshots and rendezvous."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass, replace

from fleet.model import resources
from fleet.model.errors import DamagedCheckpointError
from fleet.model.failures import Failure
from workers.attempt import determined_variables, environment, failures, program, startup_hooks
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import Launch, RankProcess
from workers.attempt.rank_recovery import Regroup
from workers.attempt.rendezvous import Rendezvous, StoreEndpoint
from workers.attempt.resume_drill import Drill
from workers.attempt.workspace import Workspace
from workers.checkpoints.snapshots import Snapshots
from workers.environments import runtimes
from workers.errors import SetupError
from workers.node.fork_servers import ForkServer

_GROUP_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)


@dataclass(frozen=True)
class Prepared:
    program: program.Program
    environment: dict[str, str]
    warm: ForkServer | None
    python: str
    endpoint: StoreEndpoint | None = None


class Preparation:
    def __init__(self, ctx: AttemptContext, workspace: Workspace, procs: dict[int, RankProcess]) -> None:
        self._ctx, self._workspace, self._procs = ctx, workspace, procs
        self._rendezvous: list[Rendezvous] = []
        self._files: asyncio.Task[Prepared] | None = None
        self.snapshots: Snapshots | None = None
        self._drill: Drill | None = None
        self._held = contextlib.ExitStack()
        """The attempt's use of its image and its container."""

    def cancel(self) -> None:
        if self._files:
            self._files.cancel()

    async def close(self) -> None:
        if self._files:
            await asyncio.wait([self._files])
        self._held.close()
        for rendezvous in self._rendezvous:
            rendezvous.close()
        if self._drill:
            self._drill.close()
        if self.snapshots:
            await self.snapshots.close()

    async def run(self) -> Prepared | Failure:
        """Prepare for the plan's generation. The files and the interpreter are prepared once, for all generations."""
        try:
            self._files = self._files or self._ctx.node.loop.create_task(self._prepare())
            prepared = await asyncio.shield(self._files)
            return prepared if self._ctx.is_driver else await self._meet(prepared)
        except DamagedCheckpointError as error:
            if self._ctx.plan.attempt.resume_from and not self._ctx.joined_late:
                return Failure("checkpoint", type(error).__name__, str(error))
            in_folder = "://" not in (self._workspace.origin or "")
            return Failure("setup", type(error).__name__, str(error), local=in_folder)
        except Exception as error:
            node = self._ctx.node
            if isinstance(error, FileNotFoundError) and str(error.filename).startswith(f"{node.folder}/"):
                return failures.unfit(node.name, error)  # No rank has started, so the job did not remove the file.
            return failures.from_error(error, node.name)

    async def _prepare(self) -> Prepared:
        ctx, workspace = self._ctx, self._workspace
        await ctx.store(workspace.prepare)
        await workspace.checkpoint_dir.put_in_place()
        runtime = await runtimes.prepare(ctx, workspace, environment.for_job(ctx), self._held)
        ctx.view = runtime.view
        variables = {**runtime.environment, "FLEET_CHECKPOINT_DIR": str(workspace.checkpoint_dir.path)}
        variables.pop("FLEET_PREVIOUS", None)  # On the local fleet, a job that another submits has its variables.
        variables["PWD"] = ctx.spec.env.get("PWD", str(workspace.folder))
        if ctx.spec.previous:
            variables["FLEET_PREVIOUS"] = str(workspace.previous)
        if ctx.spec.trial:
            variables["TUNE_ORIG_WORKING_DIR"] = ctx.spec.working_dir or str(workspace.source)
        variables |= {name: program.expand(variables[name], variables) for name in ctx.spec.env if name in variables}
        resuming = await self._resume_arguments(variables)
        resolve = functools.partial(
            program.resolve, ctx, runtime, workspace.source, variables, workspace.function, resuming
        )
        # A command can name a path on a dead mount, which must not block the whole worker.
        resolved = await ctx.node.in_thread(resolve) if ctx.spec.command else resolve()
        warm = None
        if resolved.python:
            resolved = program.with_python_path(resolved, variables, workspace.source)
            why = program.must_be_fresh(ctx, resolved, variables, runtime)
            if why is None and (warm := await runtimes.server(ctx, runtime)):
                why = warm.unsafe or program.shadowed(ctx, resolved, warm)
                if why and resolved.bare:
                    resolved = program.Program(resolved.bare)
            elif why is None and runtime.own_server and ctx.spec.has_own_packages:
                why = "a fork server does not start in the job's environment"
            if why:
                warm = None
                who = "trials" if ctx.is_driver else "ranks"
                ctx.note(f"{who} on {ctx.node.name} start in fresh interpreters, which is slower: {why}")
        elif ctx.spec.preload and not ctx.is_driver:
            ctx.note("preload has no effect: the command is not a plain use of the job's Python", warning=True)
        if ctx.spec.submitter:
            resolved = await ctx.node.in_thread(lambda: startup_hooks.as_submitted(ctx, resolved, workspace.source))
        if ctx.is_driver:
            variables = startup_hooks.variables(ctx, variables, None)
            return Prepared(resolved, {**variables, **environment.for_driver(ctx)}, warm, runtime.python)
        if ctx.node.info.gpus and not any(rank.gpus for rank in ctx.plan.attempt.ranks) and ctx.number == 1:
            ctx.note(f"the GPUs on {ctx.node.name} are hidden from this job, which asked for none")
        return Prepared(resolved, variables, warm, runtime.python)

    async def _meet(self, prepared: Prepared) -> Prepared:
        """Agree with the other nodes on where the ranks meet."""
        ctx, workspace = self._ctx, self._workspace
        if self.snapshots:
            await self.snapshots.close()
        # Start before the rendezvous, so that every node knows the status of node 0's folder after it.
        if ctx.trainers:
            watch = functools.partial(Snapshots, ctx, workspace.checkpoint_dir, self._procs)
            self.snapshots = await ctx.node.in_thread(watch) if workspace.origin or ctx.spec.checkpoint_dir else watch()
            self.snapshots.start()
        if ctx.spec.resume_drill and not self._drill:
            self._drill = Drill(ctx, ctx.spec.resume_drill, workspace.checkpoint_dir, self._procs)
            await self._drill.start()
        self._rendezvous.append(Rendezvous(ctx))
        endpoint = await self._rendezvous[-1].arrange(prepared.warm)
        # The first release's workers would never answer.
        if len(ctx.nodes) > 1 and ctx.plan.attempt.tag and not ctx.plan.attempt.generation:
            # Nodes can finish their downloads far apart, and a process group's timeout runs from a rank's start.
            ctx.peer_messages.post("prepared", ctx.node_rank)
            await ctx.peer_messages.gather("prepared", len(ctx.nodes))
        variables = startup_hooks.variables(ctx, prepared.environment, endpoint)
        return replace(prepared, environment=variables, endpoint=endpoint)

    def supersede(self) -> None:
        """Ranks have been replaced, so the nodes are about to meet again."""
        if self.snapshots:
            self.snapshots.stop()
        for rendezvous in self._rendezvous:
            rendezvous.is_superseded = True
        # A rank may still be about to dial the last one, and torch would keep dialling a closed port.
        while len(self._rendezvous) > 1:
            self._rendezvous.pop(0).close()

    def regroup_order(self, prepared: Prepared, rank: int) -> Regroup:
        attempt = self._ctx.plan.attempt
        assert prepared.endpoint
        variables = environment.for_rank(self._ctx, rank, prepared.endpoint, prepared.environment)
        return Regroup(
            attempt.generation,
            {name: variables[name] for name in _GROUP_VARIABLES if name in variables},
            [each.node for each in attempt.trainers],
            [each for each in range(self._ctx.world_size) if attempt.generation_of(each) == attempt.generation],
        )

    async def _resume_arguments(self, variables: dict[str, str]) -> list[str]:
        """Return `resume_args`, unless the snapshot predates the script's first save and holds only settings."""
        ctx, folder = self._ctx, self._workspace.checkpoint_dir
        words = [program.expand(word, variables) for word in ctx.spec.resume_args] if self._workspace.origin else []
        if not words:
            return []
        words, absent = await ctx.node.in_thread(functools.partial(folder.resume_args, words))
        if not absent and folder.lacks_save and ctx.plan.attempt.resume_from:
            absent = "save, only settings and logs"
        if not absent:
            return words
        if ctx.plan.attempt.resume_from is None:
            raise SetupError(f"resume_args names {absent}, which {self._workspace.origin} does not have")
        if ctx.node_rank == 0:
            ctx.warn(f"attempt {ctx.number} starts without resume_args, since its checkpoint has no {absent}")
        return []

    def launch(self, prepared: Prepared, rank: int) -> Launch:
        """Describe how to start one rank."""
        ctx, workspace, variables = self._ctx, self._workspace, prepared.environment
        if prepared.endpoint:
            variables = environment.for_rank(ctx, rank, prepared.endpoint, variables)
        request: dict[str, object] = {"folder": str(workspace.folder), "environment": variables}
        chosen = prepared.program
        if rank not in ctx.trainers:
            chosen = program.for_helper(ctx, prepared.python, chosen, workspace.source)
        if prepared.warm:
            request |= {"python": chosen.python, "threads": environment.threads(variables)}
        else:
            request["exec"] = chosen.command
        if not chosen.is_outside and (view := ctx.view.described(joined=prepared.warm is not None)):
            request["view"] = view
        visible = environment.visible_gpus(ctx, rank)
        cards = [(other.node, card) for other in ctx.plan.attempt.ranks for card in other.gpus]
        generation, is_resuming = ctx.plan.attempt.generation_of(rank), ctx.plan.attempt.resume_from is not None
        has_origin = workspace.origin and not (
            generation and is_resuming
        )  # A replacement's state comes from its peers.
        offered = workspace.restored if has_origin else None
        request["environment"] = variables | determined_variables.for_rank(ctx, variables, offered)
        rank_info = {
            "world_rank": rank,
            "world_size": ctx.world_size,
            "local_rank": ctx.ranks.index(rank),
            "local_world_size": len(ctx.trainers) or 1,
            "node_rank": ctx.node_rank,
            "name": ctx.spec.name or ctx.job_id,
            "job_id": ctx.job_id,
            "attempt": ctx.number,
            "gpus": [visible.index(position) for position in ctx.plan.attempt.ranks[rank].gpus],
            "shared_gpus": len(cards) != len(set(cards)) or environment.on_slice(ctx, rank),
            "checkpoint": str(workspace.restored) if has_origin else None,
            "partial": bool(has_origin and workspace.resume_point and workspace.resume_point.is_partial),
            "resuming": is_resuming and not generation,
            "generation": generation,
            "replaces_ranks": ctx.plan.attempt.replaces_ranks,
            "nodes": [other.node for other in ctx.plan.attempt.trainers],
            "node_cpus": ctx.node.info.resources.get(resources.CPU, 0) / resources.UNIT,
            "older_peers": len(ctx.nodes) > 1 and not ctx.plan.attempt.tag,
            "trial": self._trial_info(),
            "drill": self._drill is not None,
        }
        return Launch(prepared.warm or ctx.node.fork_servers.plain(), request, rank_info, prepared.python)

    def _trial_info(self) -> dict[str, object] | None:
        plan, trial = self._ctx.plan, self._ctx.spec.trial
        if trial is None:
            return None
        # A checkpoint from outside the sweep gives a trial its weights, but not its count of iterations.
        point = self._workspace.resume_point
        reached = point.metrics if point and (plan.attempt.resume_from or trial.borrowed) else {}
        return {
            **trial.model_dump(),
            "reached": {name: reached.get(name) for name in ("training_iteration", "time_total_s")},
            "bundles": [resources.to_amounts(rank.resources) for rank in plan.attempt.ranks],
            "folder": str(self._workspace.folder),
        }
