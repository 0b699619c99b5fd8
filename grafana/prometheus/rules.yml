groups:
  # After launch: vLLM's and Triton's own metrics, from the job "inference". No load test is needed.
  # Every limit and price here is an example. Replace each line marked EDIT with your own figure.
  - name: inference-slo
    rules:
      - alert: InferenceServerDown
        expr: up{job="inference"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      # vLLM's buckets are too wide for a percentile, but the share beyond a bucket's edge is exact.
      # So `le` must be one of the edges on the server's page, spelt as it is there.
      - alert: SlowFirstTokens
        # EDIT: ttft_p95<500ms
        expr: |
          1 - sum by (model_name) (rate(vllm:time_to_first_token_seconds_bucket{le="0.5"}[5m]))
            / sum by (model_name) (rate(vllm:time_to_first_token_seconds_count[5m]))
          > 0.05
          and sum by (model_name) (increase(vllm:time_to_first_token_seconds_count[5m])) >= 20
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: {{ $value | humanizePercentage }} of first tokens are late."

      - alert: SlowOutputTokens
        # EDIT: tpot_p95<75ms
        expr: |
          1 - sum by (model_name) (rate(vllm:request_time_per_output_token_seconds_bucket{le="0.075"}[5m]))
            / sum by (model_name) (rate(vllm:request_time_per_output_token_seconds_count[5m]))
          > 0.05
          and sum by (model_name) (increase(vllm:request_time_per_output_token_seconds_count[5m])) >= 20
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: {{ $value | humanizePercentage }} of answers stream too slowly."

      - alert: LlmRequestsFailing
        # EDIT: errors<1%. This sees the engine's errors, not requests refused before they reach it.
        expr: |
          sum by (model_name) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
            / sum by (model_name) (rate(vllm:request_success_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }}: {{ $value | humanizePercentage }} of requests fail."

      - alert: KvCacheFull
        expr: sum by (model_name, instance) (rate(vllm:num_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps pausing requests to free its KV cache."

      - alert: SlowImages
        # EDIT: a mean of 0.1 s. By default Triton gives no percentiles.
        expr: |
          sum by (model) (rate(nv_inference_request_duration_us[5m])) / 1e6
            / sum by (model) (rate(nv_inference_request_success[5m]))
          > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }}: a request takes {{ $value | humanizeDuration }} on average."

      - alert: ImageRequestsFailing
        # EDIT: errors<1%
        expr: |
          sum by (model) (rate(nv_inference_request_failure[5m]))
            / (sum by (model) (rate(nv_inference_request_failure[5m]))
              + sum by (model) (rate(nv_inference_request_success[5m])))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }}: {{ $value | humanizePercentage }} of requests fail."

  - name: inference-cost
    rules:
      # A replica is paid for whether or not it answers.
      - record: instance:cost_per_hour
        # EDIT: one replica's hourly cost, with tax
        expr: group by (instance) (up{job="inference"}) * 2.50

      # Both unit costs cover the replicas that serve that kind of work. With no work they are +Inf.
      - record: fleet:cost_per_million_tokens:rate1h
        expr: |
          sum(instance:cost_per_hour and on (instance) count_over_time(vllm:prompt_tokens_total[1h]))
            / (sum(rate(vllm:prompt_tokens_total[1h])) + sum(rate(vllm:generation_tokens_total[1h])))
            / 3600 * 1e6

      - record: fleet:cost_per_thousand_images:rate1h
        expr: |
          sum(instance:cost_per_hour and on (instance) count_over_time(nv_inference_count[1h]))
            / sum(rate(nv_inference_count[1h]))
            / 3600 * 1e3

      - alert: TokensCostTooMuch
        # EDIT: the most that a million tokens, input plus output, may cost
        expr: fleet:cost_per_million_tokens:rate1h > 1.00
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: 'A million tokens cost {{ $value | printf "%.2f" }}: too many replicas for the traffic.'

      - alert: ImagesCostTooMuch
        # EDIT: the most that a thousand images may cost
        expr: fleet:cost_per_thousand_images:rate1h > 0.05
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: 'A thousand images cost {{ $value | printf "%.3f" }}: too many replicas for the traffic.'

      - alert: FleetOverBudget
        # EDIT: the monthly budget
        expr: sum(instance:cost_per_hour) * 730 > 5000
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: 'At its present size the fleet costs {{ $value | printf "%.0f" }} a month.'

  # During a load test, such as a soak left overnight. The limits are those of --slo.
  - name: loadtest
    rules:
      - alert: LoadTestMissesSlo
        expr: |
          1 - rate(loadtest_slo_misses_total[1m]) / rate(loadtest_slo_samples_total[1m])
          < loadtest_slo_objective_ratio
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: only {{ $value | humanizePercentage }} meet {{ $labels.limit }}."

      - alert: LoadGeneratorBusy
        expr: avg_over_time(loadtest_generator_cpu_ratio[1m]) > 0.9
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }}: the generator is short of CPU. Add workers with --processes."
