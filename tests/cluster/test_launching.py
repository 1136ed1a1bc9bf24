"""`cluster/`, as it stands. Its machines' addresses and user are those of the test's machines."""

import json
import re
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import yaml

from tests.cluster.hosts import Machine, join, require_machines
from tests.processes import run_python, write_script

CLUSTER = Path(__file__).parents[2] / "cluster"


def read(name):
    return yaml.safe_load((CLUSTER / name).read_text())


@pytest.mark.parametrize("name", ["local.yaml", "aws.yaml"])
def test_the_launchers_configurations_fit_rays_schema(name):
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read(name), schema)


def test_the_head_on_aws_may_pass_each_workers_role():
    cluster, made = read("aws.yaml"), read("aws-roles.yaml")["Resources"]
    roles = {
        resource["Properties"]["InstanceProfileName"]: resource["Properties"]["Roles"][0]["Ref"]
        for resource in made.values()
        if resource["Type"] == "AWS::IAM::InstanceProfile"
    }
    nodes = {
        name: roles[node["node_config"]["IamInstanceProfile"]["Name"]]
        for name, node in cluster["available_node_types"].items()
    }
    (policy,) = made[nodes.pop(cluster["head_node_type"])]["Properties"]["Policies"]
    (statement,) = policy["PolicyDocument"]["Statement"]
    assert statement["Action"] == "iam:PassRole"
    assert set(nodes.values()) == {statement["Resource"]["Fn::GetAtt"][0]}


def test_the_kuberay_jobs_pods_fit_the_schema_of_kubernetes_and_have_the_jobs_roles():
    job = read("rayjob.yaml")["spec"]
    groups = [job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]]
    for group in groups:
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        kubernetes_validate.validate({**pod, "metadata": {"name": "a"}}, "1.33", strict=True)
    assert job["rayClusterSpec"]["autoscalerOptions"]["version"] == "v2"
    roles = {group["labels"]["role"] for group in groups[1:]}
    assert set(re.findall(r"-role (\w+)", job["entrypoint"])) == roles


PRIVATE_DISKS = """
    import os, pytest
    import raydata_feed as rf

    os.makedirs("/run/data")
    rows = rf.from_arrays({"n": list(range(100))})
    rows.write_recordio("/run/data/shards", num_workers=0)
    feed, away = rf.read_recordio("/run/data/shards").batch(10), {"role": "reader"}
    with pytest.raises(rf.StorageError, match="readers' node 192.0.2.11 cannot see it"):
        list(feed.loader(1, reader_labels=away))
    with pytest.raises(rf.StorageError, match="on the writer's node worker is not the folder"):
        rows.write_recordio("/run/data/out", num_workers=1, worker_labels=away)
    assert os.listdir("/run/data/out") == []
    print(len(list(feed.loader(1, reader_labels={"role": "!reader"}))), "steps")
"""


@pytest.mark.timeout(600)
def test_one_script_runs_under_python_ray_submit_and_ray_job_submit(tmp_path, same_cluster):
    require_machines()
    alone = run_python(CLUSTER / "job.py", tmp_path / "alone", "--readers", "1", env=same_cluster)
    result = alone.stdout.splitlines()[-1]
    assert int(re.fullmatch(r"the student has (\d+) of 2000 held-out rows right", result)[1]) > 1800
    with ExitStack() as stack:
        laptop, head, worker = (
            stack.enter_context(closing(Machine(name, tmp_path)))
            for name in ("laptop", "head", "worker")
        )
        join(laptop, head, worker)
        shutil.copytree(CLUSTER, laptop.home / "cluster")
        laptop.run("ray get-auth-token --generate; ray up --yes cluster/local.yaml")

        # The worker has not joined yet, so the job's readers wait for it.
        arguments = f"{tmp_path}/shared --readers 1 --reader-role reader --teacher-role reader"
        output = laptop.run(f"ray submit cluster/local.yaml cluster/job.py -- {arguments}")
        assert "distilled on worker" in output and result in output

        tunnel = "-f -N -L 8265:localhost:8265 -o StrictHostKeyChecking=no"
        laptop.run(f"ssh {tunnel} -i .ssh/raydata-feed trainer@head")
        submit = "ray job submit --address http://localhost:8265 --working-dir cluster --"
        output = laptop.run(f"{submit} python job.py {arguments}")
        assert "distilled on worker" in output and result in output
        refused = laptop.run(f"! RAY_AUTH_TOKEN=wrong {submit} true")
        assert "Authentication failed" in refused

        write_script(head.home, PRIVATE_DISKS)
        assert "10 steps" in head.run("python script.py")
        worker.run("! find /run/data -type f | grep .")
