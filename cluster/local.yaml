# Machines of your own. Put in their addresses and your ssh user, then:
#
#   ray up cluster/local.yaml
#   ray submit cluster/local.yaml cluster/job.py -- /shared/job --reader-role reader
#
# On each machine, a login shell must find a `python` and a `ray` with raydata_feed and
# ray[default], of the same versions as here.
cluster_name: raydata-feed
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: trainer
  # The launcher copies this key to the head, which starts the workers. Make one for the purpose.
  ssh_private_key: ~/.ssh/raydata-feed

# `ray stop` ends every Ray process of that user on the machine. `ray down` runs it too.
head_start_ray_commands:
  - ray stop
  # Ray's second autoscaler, its default, never starts the workers of this provider.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_free_objects_batch_size=1
    ray start --head --port=6379 --labels=role=trainer
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_free_objects_batch_size=1 ray start --address=$RAY_HEAD_IP:6379 --labels=role=reader
