# One run on a cluster of its own, with two GPU workers, under the KubeRay operator:
#   kubectl apply -f configs/ray/kuberay-job.yaml
# The image is Ray's, with kvrig installed. This file has never been applied. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kvrig
spec:
  entrypoint: kvrig run demo --set device=cuda --out /tmp/run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 3600  # time to copy /tmp/run from the head
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: your-registry/kvrig:latest
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: your-registry/kvrig:latest
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
