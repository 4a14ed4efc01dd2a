# Your own hosts, reached by ssh. Fill in the addresses and the user, then, in the checkout's top folder:
#   ray up configs/ray/on-premises.yaml
# Each host needs sshd, rsync and Python 3.11 or later, the same version on all. See docs/cluster.md.
cluster_name: kvrig

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: kvrig
  ssh_private_key: ~/.ssh/id_ed25519  # copied to the head, which starts the workers with it

file_mounts:
  ~/kvrig: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - >-
    command -v kvrig || {
    python3 -m venv ~/kvrig-env && ~/kvrig-env/bin/pip install -e ~/'kvrig[cluster]' &&
    echo 'export PATH=~/kvrig-env/bin:$PATH' >> ~/.bashrc; }

# A node's address is the one that ssh reached it by. KV travels over that network.
# Ray 2.61's newer autoscaler starts one listed host too few, so the older one is asked for.
# `ray down` stops only the head. The workers leave once it has been gone for the reconnect timeout,
# but a log monitor would stay behind, so they run none. Their logs stay in /tmp/ray.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
    --system-config='{"gcs_rpc_server_reconnect_timeout_s": 30}'
worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --include-log-monitor=false
