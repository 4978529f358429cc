"""Stream games to a server, with a connection for each policy."""

import asyncio
from collections.abc import Callable, Sequence

from plugrl_async.client.pipeline import Pipeline, Reason
from plugrl_async.client.run import Run
from plugrl_async.games.games import Games
from plugrl_async.protocol.messages import ServerMetadata


async def stream_policies(
    games: Games,
    runs: Sequence[Run],
    url: str,
    should_stop: Callable[[], bool],
    on_metadata: Callable[[ServerMetadata], None],
) -> str:
    """As `Pipeline.run`. A game needs all its policies, so the first to end stops the others."""
    tasks: list[asyncio.Task[str]] = []

    def is_over() -> bool:
        return should_stop() or any(task.done() for task in tasks)

    # A game that started after the stop would complete steps of a policy that has left already.
    games.may_start = lambda: not is_over()
    pipelines = [Pipeline(run, url, is_over, on_metadata) for run in runs]
    tasks += [asyncio.create_task(pipeline.run()) for pipeline in pipelines]
    endings = await asyncio.gather(*tasks, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, BaseException):
            raise ending
    for run in runs:  # one may have ended before the last games did
        run.take(run.envs.source.table.all)
    return (Reason.SERVER_STOPPED if Reason.SERVER_STOPPED in endings else Reason.FINISHED).value
