# ray up configs/cluster/autoscaler.yaml
#
# Virtual machines on AWS. Fill in the image, and give every machine /etc/fulmen.env with FULMEN_REGISTRY_URL,
# FULMEN_LOG_URL and FULMEN_ONLINE_URL, as by its machine image or user data.
#
# Create the two instance profiles first. Both need to read, write and delete in the log's bucket. The head's also needs
# to start and stop machines, and iam:PassRole for the workers' role.
cluster_name: fulmen
max_workers: 6
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  # So that no port of Ray's faces the internet. `ray up` then has to run inside the network.
  use_internal_ips: true
  security_group:
    GroupName: fulmen
    IpPermissions:
      # Fulmen's HTTP port. Narrow the range to your load balancer's network.
      - {IpProtocol: tcp, FromPort: 8000, ToPort: 8000, IpRanges: [{CidrIp: 10.0.0.0/8}, {CidrIp: 172.16.0.0/12}]}

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/fulmen:0.1.0
  container_name: fulmen
  run_options:
    - --env-file=/etc/fulmen.env
    - --ulimit=nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    # Keeps replicas off the head.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.large
      IamInstanceProfile: {Name: fulmen-head}
  worker:
    min_workers: 1
    max_workers: 6
    # Three replicas, and a core left for HAProxy, ingest and UDFs.
    resources: {CPU: 3}
    node_config:
      InstanceType: c7a.xlarge
      IamInstanceProfile: {Name: fulmen-worker}

# The image has all that a node needs, and the defaults would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Serve has no variable for these rules, but copies this one into HAProxy's defaults.
head_start_ray_commands:
  - ray stop
  - RAY_SERVE_HAPROXY_BALANCE_ALGORITHM=$'leastconn\n    timeout http-request 10s\n    unique-id-header x-request-disconnect-disabled\n    unique-id-format ?1'
    ray start --head --port=6379 --dashboard-host=0.0.0.0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_SERVE_HAPROXY_BALANCE_ALGORITHM=$'leastconn\n    timeout http-request 10s\n    unique-id-header x-request-disconnect-disabled\n    unique-id-format ?1'
    ray start --address=$RAY_HEAD_IP:6379
