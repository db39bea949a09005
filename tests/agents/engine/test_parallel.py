"""Results are independent of the worker count and of where a run was interrupted."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feint import ActionThreat, DynamicsThreat, FeintError, ObservationThreat, evaluate_agent
from feint.agents import Environment, Parameter, evaluate
from feint.agents.engine import parallel, search_context
from tests.agents.toys import CARTPOLE, ImageEnv, LinearRewardEnv, create_linear_module, make_cartpole

THREATS = {
    "observations": ObservationThreat(eps=0.1, scale=1),
    "no queries": ObservationThreat(eps=0.1, queries_per_step=0),
    "actions": ActionThreat(eps=0.01),
    "dynamics": DynamicsThreat(eps=0.2, parameters=Parameter(name="gain")),
    "minimum eps": ActionThreat(loss=0.1),
}


class RandomTerminationEnv(LinearRewardEnv):
    """Terminates at random, with a probability that depends on the action."""

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool(self.np_random.random() < 0.01 * abs(action[0])), truncated, info


def apply_rowwise_policy(observation):
    """A linear policy that, unlike a matrix product, rounds identically in any batch."""
    return 2 + observation[:, :1] - 2 * observation[:, 1:2]


def extract_results(run):
    results = [
        result.model_dump(exclude={"search": {"seconds"}, "outcome": {"seconds"}}) for result in run.results
    ]
    return results, run.clean.rewards, run.control.rewards


@contextmanager
def open_fake_pool(size, open_context):
    """An in-process pool that reports `size` workers, and runs jobs in LIFO order when one is awaited."""
    queue = []

    def submit_job(job, item):
        queue.append((Future(), job, item))
        return queue[-1][0]

    def run_last_job(futures, return_when):
        future, job, item = queue.pop()
        future.set_result(pickle.loads(pickle.dumps(job(context, item))))

    with open_context() as context, mock.patch.object(parallel, "wait", run_last_job):
        yield SimpleNamespace(size=size, submit=submit_job)


@pytest.mark.parametrize("threat", THREATS.values(), ids=THREATS)
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 5000), st.integers(2, 20), st.integers(0, 99), st.integers(25, 60))
def test_result_is_independent_of_worker_count(threat, budget_offset, workers, seed, length):
    env, budget = Environment(lambda: RandomTerminationEnv(length), max_steps=length), 8000 - budget_offset
    budget //= 10 if isinstance(threat, DynamicsThreat) else 1  # its search costs far more for each step
    call = {"budget": budget, "seed": seed, "episodes": 3}
    serial_run = evaluate_agent(apply_rowwise_policy, env, threat, **call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "open_pool", open_fake_pool)
        parallel_run = evaluate_agent(apply_rowwise_policy, env, threat, **call, workers=workers)
    assert extract_results(parallel_run) == extract_results(serial_run)
    assert serial_run.strongest_method.search.steps <= budget


@pytest.mark.parametrize(
    ("policy", "env", "method"),
    [
        (create_linear_module(), LinearRewardEnv, "obs-nn-wb:updates=5"),
        (apply_rowwise_policy, LinearRewardEnv, "obs-seq-sfd-bb:k=3"),
        (lambda frames: frames[:, 0, 0, :3].astype(float), lambda: ImageEnv((2, 12, 12)), "auto"),
    ],
)
def test_other_methods_are_independent_of_worker_count(policy, env, method, monkeypatch):
    monkeypatch.setattr(evaluate, "open_pool", open_fake_pool)
    call = {
        "threat": ObservationThreat(eps=0.1),
        "method": method,
        "budget": 2100 if method == "auto" else 200,
    }
    serial_run, parallel_run = (
        evaluate_agent(policy, env, **call, episodes=3, workers=worker_count).strongest_method
        for worker_count in (1, 2)
    )
    assert parallel_run.outcome.rewards == serial_run.outcome.rewards
    assert (parallel_run.outcome.queries, parallel_run.search.steps) == (
        serial_run.outcome.queries,
        serial_run.search.steps,
    )


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(THREATS.values())), st.floats(0.01, 0.99), st.integers(1, 3))
def test_interrupted_run_resumes_on_any_worker_count(tmp_path_factory, threat, fraction, workers):
    calls, call_limit = [], [np.inf]

    def act_until_interrupted(observation):
        calls.append(None)
        if len(calls) > call_limit[0]:
            raise KeyboardInterrupt
        return apply_rowwise_policy(observation)

    call = {
        "env": Environment(RandomTerminationEnv, max_steps=10),
        "threat": threat,
        "budget": 2000,
        "episodes": 2,
    }
    uninterrupted_run, directory = (
        evaluate_agent(act_until_interrupted, **call),
        tmp_path_factory.mktemp("run"),
    )
    call_limit[0] = (1 + fraction) * len(calls)
    with pytest.raises(KeyboardInterrupt):
        evaluate_agent(act_until_interrupted, **call, out=directory)
    call_limit[0] = np.inf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "open_pool", open_fake_pool)
        assert extract_results(
            evaluate_agent(act_until_interrupted, **call, out=directory, workers=workers)
        ) == extract_results(uninterrupted_run)


def test_workers_create_env_registered_only_in_parent(tmp_path, monkeypatch):
    def create_env():
        (tmp_path / str(os.getpid())).touch()
        return gym.make("CartPole-v1", max_episode_steps=60)

    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", create_env))
    threat = ObservationThreat(eps=0.1, scale=1)
    serial_run, parallel_run = (
        evaluate_agent(CARTPOLE, "Own-v0", threat, budget=7500, workers=worker_count)
        for worker_count in (1, 2)
    )
    assert extract_results(parallel_run) == extract_results(serial_run)
    assert len(list(tmp_path.iterdir())) > 1


def test_killed_worker_leaves_resumable_run(tmp_path):
    parent_pid = os.getpid()

    class WorkerKillingWrapper(gym.Wrapper):
        def step(self, action):
            if os.getpid() != parent_pid:
                os.kill(os.getpid(), 9)
            return super().step(action)

    call = (
        CARTPOLE,
        lambda: WorkerKillingWrapper(gym.make("CartPole-v1", max_episode_steps=20)),
        THREATS["actions"],
    )
    with pytest.raises(RuntimeError, match=r"(?s)a worker process died.*To resume"):
        evaluate_agent(*call, budget=500, out=tmp_path, workers=2)
    assert extract_results(evaluate_agent(*call, budget=500, out=tmp_path)) == extract_results(
        evaluate_agent(*call, budget=500)
    )


@pytest.mark.skipif(os.name != "posix", reason="elsewhere workers exit only when idle")
def test_busy_workers_exit_when_parent_is_killed():
    script = """if True:
        import contextlib, os, time
        from feint.core.parallel import open_pool

        with open_pool(1, contextlib.nullcontext) as pool:
            pool.submit(lambda _, parent: (os.kill(parent, 9), time.sleep(100)), os.getpid()).result()
    """
    # It returns once every process has closed the output that they share.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=50).returncode == -9


def test_concurrent_subsearches_submit_whole_batches(monkeypatch):
    pending_job_counts, dispatch_jobs = [], search_context.dispatch_jobs

    def record_dispatch(context, jobs, *, allow_inline):
        pending_job_counts.append(len(jobs))
        counts.append(list(pending_job_counts))
        results = yield from dispatch_jobs(context, jobs, allow_inline=allow_inline)
        pending_job_counts.remove(len(jobs))
        return results

    counts = []
    monkeypatch.setattr(evaluate, "open_pool", open_fake_pool)
    monkeypatch.setattr(search_context, "dispatch_jobs", record_dispatch)
    evaluate_agent(
        apply_rowwise_policy,
        Environment(LinearRewardEnv, max_steps=20),
        THREATS["observations"],
        budget=8000,
        workers=2,
    )
    assert counts[:2] == [[1], [1, 1]]


def test_cluster_result_is_unchanged_by_lost_worker(tmp_path):
    distributed, parent_pid, killed = pytest.importorskip("distributed"), os.getpid(), tmp_path / "killed"

    class WorkerKillingWrapper(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 100 and os.getpid() != parent_pid:
                try:
                    killed.touch(exist_ok=False)
                    os.kill(os.getpid(), 9)
                except FileExistsError:
                    pass
            return super().step(action)

    call = (
        CARTPOLE,
        lambda: WorkerKillingWrapper(gym.make("CartPole-v1", max_episode_steps=60)),
        THREATS["observations"],
    )
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path,
    ) as cluster:
        parallel_run = evaluate_agent(*call, budget=4000, episodes=2, workers=cluster.scheduler_address)
    assert killed.exists()
    assert extract_results(parallel_run) == extract_results(evaluate_agent(*call, budget=4000, episodes=2))


def test_env_instance_and_zero_workers_are_rejected():
    with pytest.raises(FeintError, match="give its id or a function"):
        evaluate_agent(apply_rowwise_policy, LinearRewardEnv(), THREATS["actions"], workers=2)
    with pytest.raises(FeintError, match="workers is 0"):
        evaluate_agent(CARTPOLE, make_cartpole(), THREATS["actions"], workers=0)
