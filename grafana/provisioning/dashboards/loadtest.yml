apiVersion: 1

providers:
  - name: loadtest
    type: file
    folder: Load tests
    options:
      path: /etc/grafana/dashboards
