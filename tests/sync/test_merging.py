"""The planner against brute force, and its plans in real DDP."""

import inspect
import json
from dataclasses import replace
from functools import partial
from itertools import accumulate, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from common.base.distributed import data_parallel
from common.base.errors import UserError
from common.base.launchers import detect_launch
from common.base.rendezvous import join_world
from common.models.classifiers import build_image_model
from common.sync.mgwfbp import (
    BucketPlan,
    Link,
    MergedAllReduce,
    add_plan,
    best_groups,
    end_time,
    fit_link,
    read_plans,
    robust_groups,
)
from common.tasks.recurrent import LanguageModel
from tests.helpers import assert_same_weights, events, imagenet_flags, only_error
from tests.testbed import kills
from tests.testbed.jobs import Job

needs_lists = pytest.mark.skipif(
    "bucket_cap_mb_list" not in inspect.signature(DistributedDataParallel).parameters, reason="needs a newer torch"
)


def test_a_case_that_the_greedy_rule_loses():
    problem = (2, 4, 8), (3, 5, 3), Link(3, 1)
    assert best_groups(*problem) == [1, 2]
    assert [end_time(*problem, groups) for groups in ([1, 2], [2, 1], [3], [1, 1, 1])] == [19, 21, 22, 22]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=7),
    st.integers(1, 6),
    st.integers(0, 3),
)
def test_the_plan_is_the_best_of_all_partitions(tensors, latency, per_byte):
    ready, sizes = [*accumulate(wait for wait, _ in tensors)], [size for _, size in tensors]

    def outcome(cuts):
        end = waiting = 0
        for at, size, is_sent in zip(ready, sizes, [*cuts, True], strict=True):
            waiting += size
            if is_sent:
                end, waiting = max(end, at) + latency + per_byte * waiting, 0
        return end, 1 + sum(cuts)

    groups = best_groups(ready, sizes, link := Link(latency, per_byte), slack=0)
    best = min(map(outcome, product([False, True], repeat=len(sizes) - 1)))
    assert (end_time(ready, sizes, link, groups), len(groups)) == best


def test_a_plan_holds_on_a_link_that_is_faster_or_slower_than_it_measured():
    """In a model whose heavy layers come first, as a ResNet's do. The link alone sets the earliest end."""
    ready, sizes = [*range(1, 301)], [16] * 100 + [4] * 100 + [1] * 100

    def worst_delay(groups):
        links = [Link(0.5, factor * 0.15) for factor in (0.77, 1, 1.3)]
        earliest = [end_time(ready, sizes, link, best_groups(ready, sizes, link, slack=0)) for link in links]
        return max(end_time(ready, sizes, link, groups) / end for link, end in zip(links, earliest, strict=True))

    assert worst_delay(robust_groups(ready, sizes, Link(0.5, 0.15))) < 1.02
    assert worst_delay(best_groups(ready, sizes, Link(0.5, 1.3 * 0.15))) > 1.05


def test_fitting_a_link():
    sizes = [4096 * 4**power for power in range(7)]
    assert fit_link(sizes, [1e-3 + 1e-9 * size for size in sizes]) == pytest.approx((1e-3, 1e-9), rel=1e-6, abs=0)
    for seconds in ([1e-3] * 7, [1e-3 / place for place in range(1, 8)]):
        link = fit_link(sizes, seconds)
        assert link.seconds_per_byte == 0 and best_groups([0.001, 0.002, 0.003], [5, 5, 5], link) == [3]


def test_a_small_gain_keeps_ddps_buckets_and_a_bad_file_is_named(tmp_path):
    plan = BucketPlan(2, 1e-4, 1e-6, 0.3, {"b": 0.1, "a": 0.2}, {"a": 100, "b": 100_000})
    assert plan.solved(False).groups == [1, 1] and replace(plan, compute_s=10).solved(False).groups is None
    add_plan(file := tmp_path / "buckets.json", plan.solved(False))
    assert read_plans(file) == [plan.solved(False)]
    fields = json.loads(file.read_text())[0]
    for content in ("", "{}x", "[1]", *(json.dumps([fields | {"groups": groups}]) for groups in ([3], [2, 0], "ab"))):
        file.write_text(content)
        with pytest.raises(UserError, match=r"Cannot read the plan .*buckets\.json"):
            read_plans(file)


def record_buckets():
    with join_world(detect_launch(), torch.device("cpu")) as world:
        for is_text, deterministic in product([False, True], repeat=2):
            torch.manual_seed(0)
            model = LanguageModel(50, 16, 2) if is_text else build_image_model("resnet20", "cifar10", 10, 8)
            batch = torch.randint(50, (5, 3)) if is_text else torch.randn(2, 3, 8, 8)
            name_of, seen = {parameter: name for name, parameter in model.named_parameters()}, []

            def hook(group, bucket, seen=seen, name_of=name_of):
                seen.append({name_of[parameter] for parameter in bucket.parameters()})
                return allreduce_hook(group, bucket)

            def wrap(model, hook=None, recording=hook, **options):
                return data_parallel(model, world, hook=recording, **options)

            def step(sync, batch=batch):
                output = sync.module(batch)
                (output[0] if isinstance(output, tuple) else output).sum().backward()

            step(measuring := MergedAllReduce(model, partial(data_parallel, world=world), world))
            # A link on which small groups pay, whatever this machine's is.
            size, seconds = sum(measuring.plan.sizes.values()), max(measuring.plan.ready_s.values())
            plan = replace(measuring.plan, latency_s=seconds / 1000, seconds_per_byte=seconds / size)
            plan = world.from_main(partial(plan.solved, deterministic, least_gain=-1))
            del measuring
            sync = MergedAllReduce(model, wrap, world, deterministic=deterministic, given=plan)
            for _ in range(1 if deterministic else 2):
                seen.clear()
                step(sync)
            ends = [*accumulate(plan.groups)]
            assert len(ends) > 1 and seen == [{*plan.names[a:b]} for a, b in zip([0, *ends], ends, strict=False)]


@needs_lists
def test_ddp_sends_the_planned_groups():
    Job(record_buckets, [], 2).succeed()


def always_merge(_rank):

    from common.sync import mgwfbp

    mgwfbp.MergedAllReduce.least_gain, mgwfbp.time_link = -1, lambda size, *_: Link(1e-6, 1e-3 / size)


@needs_lists
@pytest.mark.parametrize("flags", ["--dataset cifar10 --optimizer kfac --accum-steps 2", "--dataset ptb"])
def test_measuring_leaves_no_trace_in_the_weights(tmp_path, flags):
    for buckets in ("auto", "default"):
        arguments = ["--test", "--device", "cpu", *flags.split(), "--buckets", buckets]
        Job("trainer_multi.py", [*arguments, "--output-dir", tmp_path / buckets], 2, prepare=always_merge).succeed()
    assert_same_weights(tmp_path / "auto", tmp_path / "default")
    (line,) = events(tmp_path / "auto", "buckets")
    sizes = [line[f"bytes_{number}"] for number in range(line["buckets"])]
    assert len(sizes) > 1 and 5 * sum(sizes) == events(tmp_path / "auto", "train")[0]["bytes_sent"]


@needs_lists
def test_a_plan_outlives_stops_and_repeats_a_run_across_the_switch_to_low_rank(few_images, tmp_path):
    def launch(folder, *flags, ranks=3):
        same = ["--recipe", "standard", "--deterministic", "--iters", 4, "--factorize", 3, 6, "--fr-warmup-epoch", 1]
        arguments = imagenet_flags(few_images, tmp_path / folder, *same, "-p", 1, "-b", 8, *flags)
        return Job("train_lowrank.py", arguments, ranks, prepare=always_merge)

    for stop in (["--max-steps", 2], ["--max-steps", 4], []):
        assert "give --buckets its buckets.json" in launch("auto", "--buckets", "auto", *stop).succeed()
    assert [line["global_step"] for line in events(tmp_path / "auto", "buckets")] == [0, 4]
    file = tmp_path / "auto/buckets.json"
    launch("file", "--buckets", file).succeed()
    assert kills.differences(tmp_path / "file", tmp_path / "auto") == [] and len(read_plans(file)) == 2

    launch("auto", "--buckets", "auto", "--epochs", 3, ranks=2).succeed()
    assert [plan.ranks for plan in read_plans(file)] == [3, 2]
    assert "has no plan for tensors of this model" in only_error(
        launch("other", "--buckets", file, "-rf", 2, "--classes", 9)
    )
    assert "--buckets auto never acts" in launch("alone", "--buckets", "auto", ranks=1).succeed()
