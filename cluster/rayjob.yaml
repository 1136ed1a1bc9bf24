# For KubeRay 1.6 or later. Push the image of cluster/Dockerfile, put in its name and a bucket
# that the pods may write to, then: kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydata-feed
spec:
  entrypoint: >-
    python /home/ray/job.py s3://BUCKET/job
    --readers 8 --reader-role reader --teacher-role teacher --teacher-gpus 1
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    # The first version ignores the labels that an actor asks for, and so may start the wrong pods.
    autoscalerOptions: {version: v2}
    headGroupSpec:
      labels: {role: trainer}
      rayStartParams: {}
      template:
        spec:
          containers:
            - &container
              name: ray
              image: registry.example.com/raydata-feed
              env:
                - {name: RAY_free_objects_batch_size, value: "1"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: readers
        labels: {role: reader}
        replicas: 2
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - *container
      - groupName: teachers
        labels: {role: teacher}
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
