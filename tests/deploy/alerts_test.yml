rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'ptcd_job_latest_step{training_job="well"}', values: 10+10x30}
      - {series: 'ptcd_job_protected_step{training_job="well"}', values: 0+10x30}
      - {series: 'ptcd_job_latest_step{training_job="behind"}', values: 10+10x30}
      - {series: 'ptcd_job_protected_step{training_job="behind"}', values: 10+0x30}
      - {series: 'ptcd_job_rescaling{training_job="busy"}', values: 1+0x30}
      - {series: 'ptcd_job_rescales_total{training_job="busy"}', values: 1+1x30}
      - {series: 'ptcd_job_rescaling{training_job="stuck"}', values: 1+0x30}
      - {series: 'ptcd_job_rescales_total{training_job="stuck"}', values: 4+0x30}
    alert_rule_test:
      - alertname: PtcdStateUnprotected
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, training_job: behind}
            exp_annotations:
              summary: Losing a node would cost behind training. See `ptcctl job show`.
      - alertname: PtcdRescaleStuck
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, training_job: stuck}
            exp_annotations:
              summary: A rescale of stuck has run for 10 minutes. See `ptcctl status`.
