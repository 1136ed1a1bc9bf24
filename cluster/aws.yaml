# AWS, with CPU nodes for readers and GPU nodes for teachers, which start when a job asks for them.
# From the root of a clone, with boto3 and the AWS command installed:
#
#   aws cloudformation deploy --template-file cluster/aws-roles.yaml --stack-name raydata-feed \
#     --region us-west-2 --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=BUCKET
#   ray up cluster/aws.yaml
#   ray submit cluster/aws.yaml cluster/job.py -- s3://BUCKET/job \
#     --reader-role reader --teacher-role teacher --teacher-gpus 1
cluster_name: raydata-feed
auth_mode: token
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: trainer
available_node_types:
  trainer:
    resources: {}
    labels: {role: trainer}
    node_config:
      InstanceType: m6i.2xlarge
      # The launcher's own role lacks iam:PassRole, so it can start no worker that has a role.
      IamInstanceProfile: {Name: raydata-feed-head}
  reader:
    max_workers: 8
    resources: {}
    labels: {role: reader}
    node_config:
      InstanceType: c6i.4xlarge
      # Losing a reader's node changes no batch.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raydata-feed-worker}
  teacher:
    max_workers: 4
    resources: {}
    labels: {role: teacher}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      InstanceType: g5.xlarge
      IamInstanceProfile: {Name: raydata-feed-worker}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}

file_mounts:
  ~/raydata_feed: .
rsync_exclude: ["**/.git", "**/.venv"]
setup_commands:
  - pip install ~/raydata_feed

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_free_objects_batch_size=1 ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_free_objects_batch_size=1 ray start --address=$RAY_HEAD_IP:6379
