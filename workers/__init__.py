"""The parts that do the work: data, rollout, rewards, engines and trainers. Nothing here knows of Ray."""
