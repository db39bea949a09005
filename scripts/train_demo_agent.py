"""Train the CartPole agent that `feint demo` attacks: `python scripts/train_demo_agent.py`."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "feint" / "demo" / "cartpole.onnx"
ENV_ID = "CartPole-v1"
TRAINING_STEP_COUNT = 60_000
EVALUATION_EPISODE_COUNT = 20


def train_agent() -> PPO:
    model = PPO(
        "MlpPolicy",
        make_vec_env(ENV_ID, n_envs=8, seed=0),
        learning_rate=1e-3,
        n_steps=128,
        batch_size=256,
        policy_kwargs={"net_arch": [32, 32]},
        seed=0,
        device="cpu",
    )
    return model.learn(TRAINING_STEP_COUNT)


def convert_actor_to_onnx(model: PPO) -> onnx.ModelProto:
    """Build a graph of the actor, which maps observations, shape (N, 4), to logits, shape (N, 2)."""
    linear_layers = [*list(model.policy.mlp_extractor.policy_net)[::2], model.policy.action_net]
    initializers: list[TensorProto] = []
    nodes, input_name = [], "observation"
    for index, layer in enumerate(linear_layers):
        parameter_names = [f"weight{index}", f"bias{index}"]
        arrays = (parameter.detach().numpy() for parameter in layer.parameters())
        initializers += map(numpy_helper.from_array, arrays, parameter_names)
        is_output_layer = layer is linear_layers[-1]
        output_name = "logits" if is_output_layer else f"sum{index}"
        nodes.append(helper.make_node("Gemm", [input_name, *parameter_names], [output_name], transB=1))
        if not is_output_layer:
            input_name = f"hidden{index}"
            nodes.append(helper.make_node("Tanh", [output_name], [input_name]))
    graph_input = helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", 4])
    graph_output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 2])
    graph = helper.make_graph(nodes, "cartpole", [graph_input], [graph_output], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    model = train_agent()
    evaluation_env = make_vec_env(ENV_ID, seed=1)
    returns, _ = evaluate_policy(model, evaluation_env, EVALUATION_EPISODE_COUNT, return_episode_rewards=True)
    onnx.save(convert_actor_to_onnx(model), OUTPUT_PATH)
    print(f"Mean return {np.mean(returns):.0f} over {EVALUATION_EPISODE_COUNT} episodes; wrote {OUTPUT_PATH}")


if __name__ == "__main__":
    main()
