"""Uses `vitrify.ray` on a cluster of two nodes. test_ray.py runs this, and says where."""

import json
import os
import signal
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import ray
from ray import serve
from ray.cluster_utils import Cluster

import vitrify
import vitrify.ray

WRITER = Path(__file__).parents[2] / "formats/2/applications/t5.vitrify"
EAGER = dict(np.load("eager.npz"))
PATH = Path("scorer.vitrify").resolve()


def assert_scores(actual, rows):
    np.testing.assert_allclose(actual, EAGER["scores"][rows], atol=1e-5)


def watch_workers(folder):
    """Has each worker's stage note its batches, and wait in the third until it is told to go on."""

    class Watched(vitrify.ray.Stage):
        batches = 0

        def __call__(self, batch):
            result = super().__call__(batch)
            self.batches += 1
            node = ray.get_runtime_context().get_node_id()
            facts = [os.getpid(), node, self._batcher.program.threads, self.batches]
            with (folder / "batches").open("a") as log:
                print(json.dumps(facts), file=log)
            if self.batches == 3:
                (folder / f"waiting-{os.getpid()}").touch()
                while not (folder / "go").exists():
                    time.sleep(0.05)
            return result

    return Watched


@ray.remote(num_cpus=0)
def kill_one_of_two_workers(folder):
    while len(waiting := list(folder.glob("waiting-*"))) < 2:
        time.sleep(0.05)
    victim = int(waiting[0].name.removeprefix("waiting-"))
    os.kill(victim, signal.SIGKILL)
    (folder / "go").touch()
    return victim


def a_killed_worker_loses_and_repeats_no_row():
    folder, count = Path.cwd(), len(EAGER["x"])
    rows = [{"row": i, "x": EAGER["x"][i], "ids": EAGER["ids"][i].tolist()} for i in range(count)]
    dataset = ray.data.from_items(rows, override_num_blocks=16)
    stage, vitrify.ray.Stage = vitrify.ray.Stage, watch_workers(folder)
    pool = ray.data.ActorPoolStrategy(size=2)
    scored = vitrify.ray.map_batches(
        dataset, vitrify.load(PATH), batch_size=10, num_cpus=2, compute=pool
    )
    vitrify.ray.Stage = stage
    victim = kill_one_of_two_workers.remote(folder)
    result = sorted(scored.take_all(), key=lambda row: row["row"])

    assert [row["row"] for row in result] == list(range(count))
    assert result[0].keys() == {"row", "scores", "best"}
    assert_scores([row["scores"] for row in result], slice(None))
    batches = [json.loads(line) for line in (folder / "batches").read_text().splitlines()]
    assert max(batch for pid, _, _, batch in batches if pid == ray.get(victim)) == 3
    assert len(batches) > count // 10, "no batch had to run again"
    assert len({node for _, node, _, _ in batches}) == 2
    assert {threads for _, _, threads, _ in batches} == {2}


def post(body, read=json.load):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open("http://127.0.0.1:8000/", body.encode()) as response:
            return response.status, read(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def a_deployment_answers_each_request_of_a_batch():
    x, ids = EAGER["x"], EAGER["ids"]
    # The wait is never over, so only a full batch can run.
    handle = serve.run(vitrify.ray.deployment(PATH, max_batch_size=4, batch_wait_timeout_s=1e4))
    good = {row: handle.remote(x[row : row + 2], ids=ids[row : row + 2]) for row in (0, 7, 20)}
    bad = handle.remote(x[:1], ids[:1] + 10)
    for row, response in good.items():
        assert_scores(response.result(timeout_s=120)["scores"], slice(row, row + 2))
    try:
        bad.result()
    except IndexError:
        return
    raise AssertionError("an index out of range was answered")


def a_deployment_speaks_json():
    serve.run(vitrify.ray.deployment(vitrify.load(PATH)))
    request = {"x": EAGER["x"][:11].tolist(), "ids": EAGER["ids"][:11].tolist()}
    status, answer = post(json.dumps(request))
    assert status == 200
    assert_scores(answer["scores"], slice(11))
    for body, message in {
        "{": "not JSON",
        "{}": "['x', 'ids']",
        json.dumps(request | {"x": [[1.0]] * 11}): "input 'x'",
        json.dumps(request | {"ids": [[10]] * 11}): "index",
    }.items():
        status, answer = post(body)
        assert status == 400 and message in answer["error"], answer


def a_deployment_generates():
    stored = json.loads(WRITER.with_suffix(".json").read_text())
    prompt, text = stored["prompt"], stored["text"]
    handle = serve.run(vitrify.ray.deployment(WRITER))
    assert handle.remote(prompt, max_tokens=8).result(timeout_s=120) == text
    pieces = handle.options(stream=True).stream.remote(prompt, max_tokens=8)
    assert "".join(piece.text for piece in pieces) == text

    request = {"prompt": prompt, "max_tokens": 8}
    assert post(json.dumps(request)) == (200, {"text": text})
    status, pieces = post(
        json.dumps(request | {"stream": True}), lambda x: list(map(json.loads, x))
    )
    assert len(pieces) > 1 and "".join(piece["text"] for piece in pieces) == text
    for bad, message in (({}, "prompt"), (request | {"top_p": 7, "stream": True}, "top_p")):
        status, answer = post(json.dumps(bad))
        assert status == 400 and message in answer["error"], answer


def the_manual_works():
    program = vitrify.load("model.vitrify")
    x = np.ones((3, *program.inputs[0].shape[1:]), np.float32)
    names = {"dataset": ray.data.from_numpy(x).rename_columns({"data": "input"}), "x": x}
    exec(Path("manual.py").read_text(), names)
    serve.shutdown()  # Its replicas hold the cores that the dataset needs.
    assert np.array_equal(names["scored"].take_batch(3)["output"], program(x))
    assert np.array_equal(names["y"], program(x))


def main():
    # With no TPU, Ray asks no metadata server about one.
    node = {"num_cpus": 2, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        a_killed_worker_loses_and_repeats_no_row()
        a_deployment_answers_each_request_of_a_batch()
        a_deployment_speaks_json()
        a_deployment_generates()
        the_manual_works()
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
