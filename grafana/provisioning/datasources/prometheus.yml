apiVersion: 1

datasources:
  - name: Prometheus
    uid: loadtest-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL  # from Grafana's environment
    isDefault: true
    jsonData:
      # Grafana sizes its rate windows from this, so keep it equal to Prometheus's scrape_interval.
      timeInterval: 2s
