"""Steps per CPU second of feint's clean episodes, relative to a plain Gymnasium loop on the same seeds."""

from collections.abc import Callable
from functools import partial
from time import process_time

import numpy as np

from benchmarks.agents.victims import parse_agents_directory
from feint.agents import Environment
from feint.agents.engine.context import EvaluationContext, open_context
from feint.agents.engine.evaluation import roll_out_clean
from feint.core.onnx_runtime import open_onnx
from feint.demo.agent import POLICY

REPEAT_COUNT = 5
"""Number of measurements whose median is reported."""


def create_baseline_loop(context: EvaluationContext, episode_count: int) -> Callable[[], int]:
    """Return a loop over one environment, with one ONNX call per step, that returns its step count."""
    env, session = context.env_pool[0], open_onnx(context.agent.source)
    input_name, output_names = session.get_inputs()[0].name, [session.get_outputs()[0].name]
    is_discrete = context.policy.is_discrete

    def run_episodes() -> int:
        step_count = 0
        for seed in range(episode_count):
            observation, _ = env.reset(seed=seed)
            for _ in range(context.max_steps):
                output = session.run(output_names, {input_name: observation[None].astype(np.float32)})[0][0]
                observation, _, terminated, truncated, _ = env.step(
                    output.argmax() if is_discrete else output
                )
                step_count += 1
                if terminated or truncated:
                    break
        return step_count

    return run_episodes


def run_feint_episodes(context: EvaluationContext, episode_count: int) -> int:
    return sum(episode.steps for episode in roll_out_clean(context, range(episode_count))[0].episodes)


def measure_step_rate(run_episodes: Callable[[], int]) -> float:
    start = process_time()
    return run_episodes() / (process_time() - start)


def main() -> None:
    directory = parse_agents_directory(__doc__)
    print("| Environment | Episodes | Bare loop | feint | Ratio |\n|---|---|---|---|---|")
    for policy, env in (
        (POLICY, Environment("CartPole-v1")),
        (directory / "mujoco" / "hopper-ddpg.onnx", Environment("Hopper-v4", max_steps=500)),
        (directory / "mujoco" / "halfcheetah-ppo.onnx", Environment("HalfCheetah-v4", max_steps=500)),
        (directory / "atari" / "pong-dqn.onnx", Environment("ALE/Pong-v5", max_steps=300)),
    ):
        with open_context(policy, env) as context:
            for episode_count in (1, 10):
                loops = (
                    create_baseline_loop(context, episode_count),
                    partial(run_feint_episodes, context, episode_count),
                )
                rates = np.array([[measure_step_rate(loop) for loop in loops] for _ in range(REPEAT_COUNT)])
                baseline_rate, feint_rate = np.median(rates, axis=0)
                ratio = np.median(rates[:, 1] / rates[:, 0])
                rate_cells = f"{baseline_rate:,.0f} | {feint_rate:,.0f} | {ratio:.2f}"
                print(f"| {env.source} | {episode_count} | {rate_cells} |")


if __name__ == "__main__":
    main()
