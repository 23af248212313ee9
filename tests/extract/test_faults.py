"""Real processes, really killed. ROICACHE_KILL_ROUNDS sets how many rounds of `kill -9` run."""

import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import assert_same_features, committed_parts, flags, free_port, run_extract, snapshot, start, wait_until

from roicache.cache_schema import Cache, InputError, RoicacheError, remove, verify
from roicache.extract.datasets.scenes import generate_scenes

IMAGES, PART_IMAGES = 160, 8


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """The settings of an extraction, and its undisturbed result."""
    folder = tmp_path_factory.mktemp("faults")
    generate_scenes(folder / "data", IMAGES)
    run_extract(folder / "data", folder / "calm", tiny)
    return {**tiny, "data": folder / "data", "part_images": PART_IMAGES, "precision": "fp32"}, folder / "calm"


@contextlib.contextmanager
def extraction(job, *more, **options):
    process = start("extract", *flags(**job[0], cache="c"), *more, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def run_job(job, **more):
    return run_extract(job[0]["data"], "c", {name: value for name, value in job[0].items() if name != "data"}, **more)


def wait_for_parts(process, count):
    wait_until(lambda: len(committed_parts("c")) >= count or process.poll() is not None)


def finish_and_compare(job):
    """The same command again does only what was not committed, and ends as if nothing had happened."""
    kept = committed_parts("c")
    assert not verify("c").damaged
    summary = run_job(job)
    assert summary.computed_images == IMAGES - PART_IMAGES * len(kept) and kept <= committed_parts("c")
    assert not verify("c").unfinished
    assert_same_features("c", job[1])


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.parametrize("round_", range(int(os.environ.get("ROICACHE_KILL_ROUNDS", "2"))))
def test_kill_9_at_a_random_moment(job, round_):
    """Every tenth round kills one worker of two instead of the whole extraction."""
    chance, kills_worker = random.Random(round_), round_ % 10 == 0
    with extraction(job, *["--workers", "2"] * kills_worker) as process:
        wait_until(lambda: Path("c/zarr.json").exists() or process.poll() is not None)
        wait_for_parts(process, chance.randrange(12))
        time.sleep(chance.uniform(0, 0.1))
        if kills_worker:
            chance.choice(workers_of(process)).kill()
            assert process.wait(300) == 0
            assert len(committed_parts("c")) == IMAGES // PART_IMAGES
    finish_and_compare(job)


def test_kill_9_while_a_tap_is_added(job):
    shutil.copytree(job[1], "c")
    remove("c", taps=["c4"])
    before, parts = snapshot("c"), committed_parts("c")
    with extraction(job, "--taps", "c4") as process:
        wait_for_parts(process, len(parts) + 3)
    kept = len(committed_parts("c") - parts)
    assert snapshot("c").items() > before.items() and not verify("c").damaged
    assert "c4" not in Cache("c").taps or kept == IMAGES // PART_IMAGES
    assert run_job(job, taps="c4").computed_images == IMAGES - PART_IMAGES * kept and not verify("c").unfinished
    assert_same_features("c", job[1])


def test_ctrl_c_a_second_writer_and_a_reader(job):
    with extraction(job) as process:
        wait_for_parts(process, 1)
        for _ in range(10):
            reader = Cache("c")
            assert len(reader.read("c4", range(len(reader)))) % (4 * PART_IMAGES) == 0
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(RoicacheError, match="Another process is writing"):
            finish_and_compare(job)
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        _, err = process.communicate(timeout=60)
        assert process.returncode == 130 and "Stopped" in err and "Traceback" not in err, err
    finish_and_compare(job)


def test_a_disk_that_fills_up(job):
    """A limit on file size makes writes fail part-way, as a full disk does, and needs no privileges."""
    run_job(job, limit=PART_IMAGES)
    with extraction(job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))) as process:
        _, err = process.communicate(timeout=120)
        assert process.returncode == 1 and "The disk is full" in err and "Traceback" not in err, err
    assert len(Cache("c").annotations("refcoco").images) == PART_IMAGES and not verify("c").unfinished
    finish_and_compare(job)


@contextlib.contextmanager
def service(*command):
    process = subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_a_separately_started_cluster(job, monkeypatch):
    address, local = (
        f"tcp://127.0.0.1:{(port := free_port())}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with service("dask", "scheduler", "--port", str(port), *local), contextlib.ExitStack() as workers:

        def join_when_waited_for(message):
            assert "Waiting for a worker" in message
            workers.enter_context(service("dask", "worker", address, "--no-nanny", *local))

        monkeypatch.setattr("roicache.extract.workers.cluster.say", join_when_waited_for)
        run_job(job, scheduler=address)
    assert_same_features("c", job[1])


def test_a_cache_on_s3(scenes, tiny, cli, monkeypatch):
    import s3fs

    port = free_port()
    credentials = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    for name, value in {**credentials, "ENDPOINT_URL": f"http://127.0.0.1:{port}"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    with service("moto.server", "--host", "127.0.0.1", "--port", str(port)) as server:
        wait_until(lambda: psutil.Process(server.pid).net_connections())
        (bucket := s3fs.S3FileSystem(use_listings_cache=False)).call_s3("create_bucket", Bucket="features")
        bucket.call_s3("put_object", Bucket="features", Key="scenes/")  # as the console's "create folder" does
        with pytest.raises(InputError, match="no cache"):
            Cache(url := "s3://features/scenes")
        for cache in (url, "local"):
            run_extract(scenes, cache, tiny, limit=10, part_images=5)
        assert_same_features(url, "local")
        assert run_extract(scenes, url, tiny, limit=10).computed_images == 0
        assert cli("train-mattnet", "--cache", url, "--steps", 2, "--width", 8, "--batch-images", 2).code == 0
        bucket.rm(f"{url}/parts/{Cache(url).snapshot.parts[0].name}/c4/c.0.0.0.0")
        assert cli("verify", "--cache", url).code == 1
        assert cli("verify", "--cache", url, "--repair").code == 0
        assert cli("remove", "--cache", url, "--tap", "c3", "--yes").code == 0
        folders = {name.split("/")[-2] for name in bucket.find(url)}
        assert folders & {"c3", "c3_mean", "c4"} == {"c4"} and not verify(url).damaged
        assert run_extract(scenes, url, tiny, limit=10, taps="c3").computed_regions == 40
        assert_same_features(url, "local")


def test_a_suspended_extraction_goes_on(job):
    """As after Ctrl-Z or a closed lid. Dask drops a silent worker after five minutes; here, after five seconds."""
    with extraction(
        job, "--workers", "1", env={**os.environ, "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "0.1s"}
    ) as process:
        wait_for_parts(process, 1)
        process.send_signal(signal.SIGSTOP)
        time.sleep(6)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0
    assert_same_features("c", job[1])
