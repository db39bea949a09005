"""The stages of the white-box reference, ordered so that a time limit cuts the least productive ones."""

from dataclasses import replace

from feint.classifiers.methods.apgd.config import RESTART_COUNTS, TARGET_COUNTS, APGDConfig

FIRST_STAGE_ITERATION_COUNT = 20
"""Steps per run in the first stage."""
FIRST_STAGE_TARGET_COUNT = 2
"""Targeted DLR runs in the first stage, after one cross-entropy run."""
FIRST_STAGE_DRAW_COUNT = 2
"""Maximum number of draws per step in the first stage."""


def create_schedule(config: APGDConfig, class_count: int) -> list[APGDConfig]:
    """Return a short first stage, followed by one stage for each run of the papers' attack.

    Args:
        config: The threat model, with the iteration and draw counts of a full run.
        class_count: The number of the model's classes.
    """
    target_count = min(TARGET_COUNTS[config.norm], config.count_other_classes(class_count))
    first_stage = replace(
        config,
        iteration_count=FIRST_STAGE_ITERATION_COUNT,
        restart_count=1,
        target_count=min(FIRST_STAGE_TARGET_COUNT, target_count),
        draw_count=min(FIRST_STAGE_DRAW_COUNT, config.draw_count),
    )
    entropy_stage = replace(config, restart_count=1, target_count=0)
    dlr_stages = [
        replace(config, restart_count=0, target_count=1, skipped_target_count=rank)
        for rank in range(target_count)
    ]
    return [first_stage, entropy_stage, *dlr_stages, *[entropy_stage] * (RESTART_COUNTS[config.norm] - 1)]
