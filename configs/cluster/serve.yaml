# serve deploy configs/cluster/serve.yaml --address http://HEAD:8265
#
# The stores' URLs hold passwords, and Ray logs `args`. So give them to every node as FULMEN_REGISTRY_URL,
# FULMEN_LOG_URL and FULMEN_ONLINE_URL.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  log_level: ERROR
  enable_access_log: false
applications:
  - name: fulmen
    route_prefix: /
    import_path: fulmen.serve.application:build
    # Any of Fulmen's settings. Unquoted, YAML would read 2:16 as a number in base 60.
    args:
      replicas: "2:16"
      json_logs: true
