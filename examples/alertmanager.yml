# An Alertmanager configuration for alerts.yml. Put your own pager and chat in the two receivers.
route:
  receiver: chat
  # The engines of a host or of a data-parallel pool often fail together, and each has an alert.
  # Those that come within `group_wait` make one page. An engine that fails later makes another.
  group_by: [fleet, alertname]
  group_wait: 2m
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity="critical"]
      receiver: pager
receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/chat
