"""The RL loop. After a fault it is simply begun again: each call picks up from what the journal says is done."""

from orchestrator.run import Run


async def train(run: Run) -> None:
    for rollout_id in range(run.state.steps, run.config.rollout.num_rollout):
        run.export_if_due()
        await run.evaluate_if_due()
        if run.state.batch is None:
            await run.generate(await run.update_weights())
        if run.looks_ahead:
            run.generate_meanwhile(await run.update_weights())
        await run.train(rollout_id)
        await run.save_if_due()
        run.recycle_leakers()
    run.export_if_due()
    await run.evaluate_if_due()
    await run.save()
