# A head and two workers with one NVIDIA L4 each, on Google Cloud. Fill in the project and a current image,
# then, in the checkout's top folder:
#   ray up configs/ray/gcp.yaml
# It matches Ray's schema, but has never been launched. See docs/cluster.md.
cluster_name: kvrig
max_workers: 2

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # One with Docker and NVIDIA's driver: gcloud compute images list --project deeplearning-platform-release
            sourceImage: projects/deeplearning-platform-release/global/images/family/your-image-family
  gpu:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      disks: *disks
      scheduling: [{onHostMaintenance: TERMINATE}]  # a machine with a GPU cannot migrate

file_mounts:
  ~/kvrig: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# The container brings Python and Ray, and torch brings its own CUDA libraries.
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: kvrig
setup_commands:
  - pip install -e ~/'kvrig[cluster]'

# With no CPUs to offer, the head takes no worker. It runs the driver and the reference model.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
