"""From a task to a scored group. `sampler` runs any rollout: one turn, tools, an environment or an agent."""
