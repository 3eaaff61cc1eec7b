"""The RL loop. After a fault it is simply begun again: each call picks up from what the journal says is done."""

from orchestrator.run import Run


async def train(run: Run) -> None:
    for rollout_id in range(run.state.steps, run.config.rollout.num_rollout):
        if run.state.batch is None:
            weights = await run.update_weights()
            await run.generate(weights)
        await run.train(rollout_id)
        await run.save_if_due()
        run.recycle_leakers()
    await run.save()
